"""The names that the manual of version 0.1.0 shows, and results that this version must reproduce."""

import inspect
import pkgutil

import pytest

import ensembler

FROZEN_NAMES = {
    "ensembler": "blend concat embed run load hookimpl Backbone Cancelled Dataset Ensemble EnsemblerError Function "
    "Head Labels Layout Location Metric Pool Problem Progress Registry Source Strategy View Result Probe Plan Sweep "
    "Trials Estimates",
    "ensembler.testing": "check_component",
    "ensembler.errors": "InputError RecipeError PluginError OutputError TrainingError ResourceError ClusterError",
    "ensembler.estimators": "BlendClassifier BlendRegressor ConcatClassifier ConcatRegressor StackingBlendClassifier "
    "StackingBlendRegressor",
    "ensembler:Result": "weights held_out search_score oof classes record predict predict_labels save export",
    "ensembler:Metric": "name tasks higher_is_better has_units smooth compiled score scorer bundled estimate sweep "
    "undefined",
    "ensembler:Head": "tasks tolerance folds fit predict extend refit as_keras",
    "ensembler:Backbone": "size smallest build preprocessing",
    "ensembler:View": "value apply portable",
    "ensembler:Problem": "w pool labels values score",
    "ensembler:Progress": "stage done total steps plan",
    "ensembler:Registry": "installed add",
}
FROZEN_PARAMETERS = {
    "Metric.score": "self y p w",
    "Head.fit": "self x labels w seed",
    "Head.predict": "self parameters x task",
    "Strategy.search": "self problem",
    "Source.load": "self labels submission needs",
    "Backbone.build": "self height width",
    "Function": "function higher_is_better reads",
    "Labels": "task y classes",
    "Ensemble": "parts stop_reason",
    "Result.save": "self folder overwrite",
    "load": "folder trust",
}


@pytest.mark.parametrize("path", FROZEN_NAMES)
def test_frozen_names_exist(path):
    owner = pkgutil.resolve_name(path)
    annotated = {name for cls in getattr(owner, "__mro__", ()) for name in inspect.get_annotations(cls)}
    assert set(FROZEN_NAMES[path].split()) <= {*dir(owner), *annotated}


@pytest.mark.parametrize("path", FROZEN_PARAMETERS)
def test_frozen_parameters_keep_their_order(path):
    expected = FROZEN_PARAMETERS[path].split()
    assert list(inspect.signature(pkgutil.resolve_name(f"ensembler:{path}")).parameters)[: len(expected)] == expected


def test_quickstart_scores_are_pinned():
    result = ensembler.run("quickstart")
    assert (result.search_score, result.held_out.ensemble) == pytest.approx((17.311347, 17.368655), abs=1e-6)
