"""Loading a pickle from version 0.1.0, which refers to internal classes by their paths at that time."""

import pickle
import pkgutil
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel

from ensembler.errors import InputError

CLASS_PATHS = {
    "ensembler.callables:Function": "ensembler.scoring.callable_metric:Function",
    "ensembler.core.ensemble:Tie": "ensembler.search.ensemble:TiedCandidate",
    "ensembler.core.heads:Heads": "ensembler.probing.probe:FittedHeadEnsemble",
    "ensembler.core.heads:Term": "ensembler.probing.probe:FittedHead",
    "ensembler.core.predictor:Finish": "ensembler.search.predictor:PostProcessor",
    "ensembler.data.dataset:Layout": "ensembler.data.layout:Layout",
    "ensembler.holdout.verdict:FoldScore": "ensembler.evaluation.held_out:FoldScore",
    "ensembler.holdout.verdict:HeldOut": "ensembler.evaluation.held_out:HeldOutSummary",
    "ensembler.result.model:Model": "ensembler.results.inference_model:InferenceModel",
    "ensembler.result.record:Member": "ensembler.results.record:MemberRecord",
    "ensembler.result.record:Node": "ensembler.results.record:EnsembleNode",
    "ensembler.result.record:Point": "ensembler.results.record:CurvePoint",
    "ensembler.result.record:Concat": "ensembler.results.record:ConcatRecord",
    "ensembler.result.record:Embeddings": "ensembler.results.record:EmbeddingsRecord",
    "ensembler.result.record:Record": "ensembler.results.record:RunRecord",
    "ensembler.result.record:*": "ensembler.results.record:*",
    "ensembler.result.result:Result": "ensembler.results.result:Result",
    "ensembler.vision.cache:Store": "types:SimpleNamespace",
    "ensembler.vision.candidates:Candidate": "ensembler.vision.candidates:ImageCandidate",
    "ensembler.vision.candidates:Output": "ensembler.vision.candidates:OutputSpec",
    "ensembler.vision.checkpoints:Checkpoint": "ensembler.vision.networks.checkpoints:Checkpoint",
    "ensembler.vision.contracts:Frame": "ensembler.vision.base:ResizeSpec",
    "ensembler.vision.extractor:_Network": "ensembler.vision.extractor_files:_NetworkRecord",
    "ensembler.vision.extractor:_Member": "ensembler.vision.extractor_files:_MemberRecord",
    "ensembler.vision.extractor:_Record": "ensembler.vision.extractor_files:_ExtractorRecord",
    "ensembler.vision.extractor:_Saved": "ensembler.vision.extractor_files:_SavedBackbone",
    "ensembler.vision.extractor:Extractor": "ensembler.vision.extractor:ImageExtractor",
    "ensembler.vision.extractor:*": "ensembler.vision.extractor:*",
    "ensembler.vision.training.options:*": "ensembler.vision.training.options:*",
    "ensembler_plugins.backbones.own:*": "ensembler_plugins.backbones.custom_model:*",
    "ensembler_plugins.backbones.zoo:*": "ensembler_plugins.backbones.pretrained:*",
    "ensembler_plugins.heads.estimators:*": "ensembler_plugins.heads.sklearn_head:*",
    "ensembler_plugins.heads.layered:*": "ensembler_plugins.heads.dense:*",
    "ensembler_plugins.heads.neighbours:*": "ensembler_plugins.heads.knn:*",
    "ensembler_plugins.heads.networks:*": "ensembler_plugins.heads.keras_head:*",
    "ensembler_plugins.metrics.decisions:*": "ensembler_plugins.metrics.classification:*",
    "ensembler_plugins.metrics.orders:*": "ensembler_plugins.metrics.ranking:*",
    "ensembler_plugins.metrics.probabilities:*": "ensembler_plugins.metrics.probabilistic:*",
    "ensembler_plugins.metrics.rankings:*": "ensembler_plugins.metrics.top_k:*",
    "ensembler_plugins.metrics.regression:*": "ensembler_plugins.metrics.regression:*",
    "ensembler_plugins.strategies.auto:*": "ensembler_plugins.strategies.auto:*",
    "ensembler_plugins.strategies.concat:*": "ensembler_plugins.strategies.greedy_concat:*",
    "ensembler_plugins.strategies.single:*": "ensembler_plugins.strategies.greedy_blend:*",
    "ensembler_plugins.strategies.wrappers:*": "ensembler_plugins.strategies.meta:*",
    "ensembler_plugins.views.pixels:*": "ensembler_plugins.views.transforms:*",
    "ensembler_plugins.views.sizes:*": "ensembler_plugins.views.resize:*",
}
"""From each `module:class` of 0.1.0 to its path today. The keys never change, even in a search and replace.

`*` stands for any class of the module that has no entry of its own, so a renamed class needs one.
"""

FIELD_NAMES: dict[str, dict[str, str | None]] = {"ensembler.vision.extractor:Extractor": {"_models": None}}
"""By the same keys: from an attribute of 0.1.0 to its name today, or to None to drop it."""


def resolve_class(module: str, name: str) -> Any:
    """Return today's class for a path of 0.1.0, or None if `CLASS_PATHS` has no entry for it."""
    path = CLASS_PATHS.get(f"{module}:{name}") or CLASS_PATHS.get(f"{module}:*")
    return pkgutil.resolve_name(path.replace("*", name)) if path else None


class _MigratingUnpickler(pickle._Unpickler):
    """Calls the constructor of each pydantic model and dataclass, so that new fields get their defaults.

    Only the pure Python unpickler lets a subclass replace the BUILD opcode.
    """

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self._field_names: dict[type, dict[str, str | None]] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (current_class := resolve_class(module, name)) is None:
            return super().find_class(module, name)
        self._field_names[current_class] = FIELD_NAMES.get(f"{module}:{name}", {})
        return current_class

    def _build_instance(self) -> None:
        instance, state = self.stack[-2:]
        if (field_names := self._field_names.get(type(instance))) is None:
            pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]
            return
        self.stack.pop()
        attributes = state.get("__dict__", state)  # pydantic nests the fields under this key
        arguments = {name: value for key, value in attributes.items() if (name := field_names.get(key, key))}
        initialize = instance.__init__
        if isinstance(instance, BaseModel) or is_dataclass(instance):
            initialize(**arguments)
        else:  # Class attributes give its defaults for old pickles, which may differ from the constructor's.
            vars(instance).update(arguments)

    dispatch[pickle.BUILD[0]] = _build_instance


def load_pickle(path: Path, trust: bool) -> Any:
    """Return the result or estimator that `pickle.dump` wrote to `path`, in this version or an earlier one."""
    if not trust:
        raise InputError(
            f"{path} is a file, expected the directory of a run. If it is a pickle, loading it can execute arbitrary "
            "code: if you trust its source, pass --trust (trust=True in Python)."
        )
    try:
        with path.open("rb") as file:
            return _MigratingUnpickler(file).load()
    except Exception as error:  # Unpickling calls arbitrary constructors, which raise any type of error.
        raise InputError(
            f"{path} cannot be loaded as a pickle ({type(error).__name__}: {error}). "
            "Expected the directory of a run, or a file that pickle.dump wrote."
        ) from error
