"""The Python interface. Like the command line, it builds a recipe and runs it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from os import PathLike
from threading import Event
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ensembler.data.option_aliases import FIT_OPTIONS, OPTION_ALIASES, SOURCE_BY_JOB, filter_job_options
from ensembler.data.pool import Task
from ensembler.io import memory_loader
from ensembler.io.dataset import Dataset
from ensembler.io.embeddings import pool_loader
from ensembler.pipeline import execute_run, run_recipe
from ensembler.recipe.schema import InMemoryBlendSettings, InMemoryConcatSettings, Recipe, Settings
from ensembler.recipe.validation import check_option_names, read_recipe, reject_unknown_keywords, validate_document
from ensembler.recipe.yaml_document import build_document, convert_paths_to_strings
from ensembler.registry import Registry
from ensembler.results.compared_run import open_compared_run
from ensembler.results.comparison import Comparison, compare_runs
from ensembler.results.result import Result
from ensembler.runtime.execution_options import ExecutionOptions
from ensembler.runtime.progress import ProgressCallback
from ensembler.scoring.callable_metric import Function, make_function_metric
from ensembler.scoring.metric import Metric
from ensembler.scoring.transforms import BlendSpace
from ensembler.search.strategy import Strategy

PathArgument = str | PathLike[str]
MetricLike: TypeAlias = str | Mapping[str, Any] | Metric | Function | Callable[..., Any]
StrategyLike: TypeAlias = str | Mapping[str, Any] | Strategy


@reject_unknown_keywords
def fit(
    path: Any,
    *,
    labels: PathArgument | None = None,
    target: str | Sequence[str] | None = None,
    text: str | Sequence[str] | None = None,
    image: str | Sequence[str] | None = None,
    tabular: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    test: Any = None,
    metric: MetricLike | None = None,
    backbones: Any = None,
    views: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    time_limit: float | None = None,
    max_cost: float | None = None,
    max_members: int | None = None,
    prune: float | None = None,
    require: str | Sequence[str] | None = None,
    head: Any = None,
    search: StrategyLike | None = None,
    holdout: int | None = None,
    seed: int | None = None,
    id: str | Sequence[str] | None = None,
    task: Task | None = None,
    positive: str | float | None = None,
    weight: str | None = None,
    group: str | None = None,
    fold: str | None = None,
    time: str | None = None,
    ignore_split_columns: bool | None = None,
    skip_invalid: bool | None = None,
    sample_submission: PathArgument | None = None,
    device: str | None = None,
    cluster: str | None = None,
    out: PathArgument | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
    executor: Executor | None = None,
    registry: Registry | None = None,
) -> Result:
    """Fit and check a predictor for raw images or a table, choosing the metric, backbones and views that are unset.

    The choices and the estimated time go to `progress` and to the `ensembler` logger before the work starts. The
    choices are also in `result.record.notes`, and in the saved `recipe.yaml`, which `run` repeats.

    Args:
        path: A directory with one subdirectory of images per class, or with such `train` and `test` directories; a
            directory of the images that `labels` names; or a table, as a file or a data frame.
        labels: A table of image names or row ids, and their labels.
        target: The label column, or several.
        text, image, tabular: A table's columns of text, of image paths, and of numbers or categories. Default:
            inferred.
        exclude: Names or globs of a table's columns to leave out.
        test: Test images or a test table. They are predicted, and scored in `result.test` if they have labels.
        metric: As in `blend`. Default: accuracy, balanced accuracy, macro F1 or RMSE, depending on the labels.
        backbones: As in `embed`. They replace the default ones; for a table, an empty list leaves only n-grams.
        views: As in `embed`. Default: chosen from the images' shape and the time.
        time_limit: The approximate total time in seconds. It limits the default backbones, and stops the searches.
        max_cost: The maximum total of the members' measured milliseconds for one row.
        prune: As in `blend`. Default: 1 standard error.
        skip_invalid: Skip unreadable images in a directory instead of raising `InputError`.
        max_members, require, head, search, holdout, seed, sample_submission, device, cluster: As in `concat`.
        id, task, positive, weight, group, fold, time, ignore_split_columns: How to read the labels, as in `blend`.
        out, overwrite, progress, cancel, executor, registry: As in `run`.

    Returns:
        A `Result`, whose `predict` takes new images, strings or tables.

    Examples:
        >>> import ensembler, polars as pl
        >>> rows = [(f"My {queue} {number} is late", queue) for number in range(30) for queue in ("card", "loan")]
        >>> tickets = pl.DataFrame(rows, ["body", "queue"], orient="row")
        >>> result = ensembler.fit(tickets, text="body", target="queue", backbones=[])
        >>> result.predict_labels(["My card has not arrived"]).tolist()
        ['card']
    """
    options = _normalize_options({name: value for name, value in locals().items() if name in FIT_OPTIONS})
    from ensembler.fitting.planner import run_fit  # Imported late to keep the start-up of a blend fast.

    document, execution = build_document(options, str, FIT_OPTIONS), ExecutionOptions(progress, cancel, executor)
    return run_fit(convert_paths_to_strings(path), document, registry or _load_default_registry(), overwrite, execution)


@reject_unknown_keywords
def run(
    recipe: PathArgument | Mapping[str, Any],
    *overrides: str,
    out: PathArgument | None = None,
    overwrite: bool = False,
    trust: bool = False,
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
    executor: Executor | None = None,
    registry: Registry | None = None,
) -> Result:
    """Run a recipe.

    Args:
        recipe: A YAML file, a run directory, a built-in recipe's name, or a mapping.
        *overrides: `KEY=VALUE` strings with dotted keys and YAML values, such as `"search.step=0.05"`.
        out: The output directory. Nothing is written unless it is set, here or in the recipe.
        overwrite: Whether to replace an earlier run in `out`.
        trust: Whether a recipe file may set `trust` on a backbone, which runs that model's own code.
        progress: A callback that receives each `Progress` update.
        cancel: Once this event is set, the run raises `Cancelled`.
        executor: An executor for the embedding, training and probing tasks.
        registry: The available components. Default: those of the installed plugins.

    Returns:
        The fitted ensemble and its scores, as from `blend` or `concat`.

    Examples:
        >>> import ensembler
        >>> ensembler.run("quickstart", "holdout=0").metric
        'rmse'
    """
    source = convert_paths_to_strings(recipe)
    validated_recipe = read_recipe(
        source, overrides, registry or _load_default_registry(), convert_paths_to_strings(out), trust
    )
    return run_recipe(validated_recipe, overwrite, ExecutionOptions(progress, cancel, executor))


@reject_unknown_keywords
def blend(
    candidates: Any,
    y: ArrayLike | PathArgument | None = None,
    *,
    metric: MetricLike,
    search: StrategyLike | None = None,
    holdout: int | None = None,
    seed: int | None = None,
    space: BlendSpace | None = None,
    calibrate: bool | None = None,
    thresholds: bool | None = None,
    max_members: int | None = None,
    max_cost: float | None = None,
    prune: float | None = None,
    time_limit: float | None = None,
    exclude: str | Sequence[str] | None = None,
    require: str | Sequence[str] | None = None,
    fixed_weights: Mapping[str, float] | None = None,
    budget: Mapping[str, Any] | None = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    folds: ArrayLike | None = None,
    times: ArrayLike | None = None,
    columns: Mapping[str, ArrayLike] | None = None,
    labels: PathArgument | None = None,
    id: str | Sequence[str] | None = None,
    target: str | Sequence[str] | None = None,
    pred: str | Sequence[str] | None = None,
    weight: str | None = None,
    group: str | None = None,
    fold: str | None = None,
    time: str | None = None,
    ignore_split_columns: bool | None = None,
    task: Task | None = None,
    positive: str | float | None = None,
    classes: ArrayLike | None = None,
    wide: bool | None = None,
    model_column: str | Sequence[str] | None = None,
    log1p: bool | None = None,
    allow_partial: bool | None = None,
    logits: bool | None = None,
    skip_invalid: bool | None = None,
    confirm_alignment: bool | None = None,
    pred_scale: float | None = None,
    test: PathArgument | Sequence[PathArgument] | None = None,
    sample_submission: PathArgument | None = None,
    scale: float | None = None,
    umap: bool | None = None,
    device: str | None = None,
    out: PathArgument | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
    executor: Executor | None = None,
    registry: Registry | None = None,
) -> Result:
    """Select and weight out-of-fold predictions, and estimate the gain by nested cross-validation.

    An option that is None takes its default.

    Args:
        candidates: Out-of-fold predictions, each `(rows,)` or `(rows, classes)`: a dict by name, a list, one array
            `(candidates, rows[, classes])`, a data frame, or paths and globs.
        y: The labels, `(rows,)` or `(rows, targets)`, or their file. Default: read from the candidates' tables.
        metric: A name, a mapping `{"use": name, **options}`, a `Metric`, a `Function`, or `f(y_true, y_pred)`.
        search: The strategy: a name, a mapping or a `Strategy`. Default: `"auto"`.
        holdout: The number of outer cross-validation folds, or 0 to skip the estimate. Default: 5.
        seed: The random seed for folds and bootstrap samples. Default: 0.
        space: The space in which predictions are averaged: `"plain"` (default), `"logit"`, `"log"` or `"rank"`.
        calibrate, thresholds: Whether to apply temperature scaling, and to tune decision thresholds. By default the
            strategy decides.
        max_members: The maximum number of ensemble members.
        max_cost: The maximum total cost of the members, in the unit of `budget["costs"]`.
        prune: Deliver the fewest first members whose score is within this many standard errors of all. Default: 0,
            which never prunes.
        time_limit: The total time limit of all searches, in seconds.
        exclude: Globs of the names or paths of candidates to leave out.
        require: The names of candidates that must be members.
        fixed_weights: Weights by name, which sum to 1, to evaluate instead of searching.
        budget: A recipe's `budget` mapping.
        sample_weight, groups, folds, times: Arrays `(rows,)`. The last three define the cross-validation splits.
        columns: Arrays `(rows,)` by name, for a metric that reads other columns, such as an event indicator.
        labels: The labels file, as an alternative to `y`.
        id, target, pred: The names of the id, label and prediction columns. Default: inferred.
        weight, group, fold, time: The names of columns that replace `sample_weight`, `groups`, `folds` and `times`.
        ignore_split_columns: Do not infer splits from columns named like `fold`, `group` or `patient_id`.
        task: The task type. Default: inferred from the labels and the metric.
        positive: The positive class of single-column binary predictions.
        classes: The class order of unnamed columns. Default: sorted.
        wide: Read each column of a table as a candidate.
        model_column: In a long table, the column that names each row's model. Default: inferred.
        log1p: Convert predictions that were saved as `log(1 + y)` to the labels' scale.
        allow_partial: Accept candidates that look truncated or predict few of the rows.
        logits: Convert candidates with values outside [0, 1] from logits to probabilities.
        skip_invalid: Skip invalid candidates instead of raising `InputError`.
        confirm_alignment: Accept the row and column order even if the values suggest another.
        pred_scale, scale: Factors for the input predictions, and for the submission's values.
        test: The test set's files, paired with the candidates by name.
        sample_submission: A template for the columns and row order of `submission.csv`.
        umap: Whether the report projects embeddings with UMAP instead of PCA. Default: True.
        device: `"cpu"`, `"gpu"` or `"gpu:N"`. Default: a GPU if available.
        out, overwrite, progress, cancel, executor, registry: As in `run`.

    Returns:
        A `Result`, with the members' `weights`, the cross-validated scores in `held_out`, the blended predictions
        `oof` `(rows[, classes])`, and `predict` for new rows.

    Examples:
        >>> import ensembler, numpy as np
        >>> rng = np.random.default_rng(0)
        >>> y = rng.normal(size=200)
        >>> oof = {name: y + rng.normal(size=200) for name in ("cnn", "vit")}
        >>> result = ensembler.blend(oof, y, metric="rmse")
        >>> sorted(result.weights), result.held_out.verdict, result.predict(oof).shape
        (['cnn', 'vit'], 'gain', (200,))
    """
    return run_job("blend", **locals())


@reject_unknown_keywords
def concat(
    candidates: Any,
    y: ArrayLike | PathArgument | None = None,
    *,
    metric: MetricLike,
    head: Any = None,
    search: StrategyLike | None = None,
    holdout: int | None = None,
    seed: int | None = None,
    calibrate: bool | None = None,
    thresholds: bool | None = None,
    max_members: int | None = None,
    max_cost: float | None = None,
    prune: float | None = None,
    time_limit: float | None = None,
    exclude: str | Sequence[str] | None = None,
    require: str | Sequence[str] | None = None,
    fixed_weights: Mapping[str, float] | None = None,
    budget: Mapping[str, Any] | None = None,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    folds: ArrayLike | None = None,
    times: ArrayLike | None = None,
    columns: Mapping[str, ArrayLike] | None = None,
    labels: PathArgument | None = None,
    id: str | Sequence[str] | None = None,
    target: str | Sequence[str] | None = None,
    pred: str | Sequence[str] | None = None,
    weight: str | None = None,
    group: str | None = None,
    fold: str | None = None,
    time: str | None = None,
    ignore_split_columns: bool | None = None,
    task: Task | None = None,
    positive: str | float | None = None,
    test: PathArgument | Sequence[PathArgument] | None = None,
    sample_submission: PathArgument | None = None,
    scale: float | None = None,
    umap: bool | None = None,
    device: str | None = None,
    cluster: str | None = None,
    out: PathArgument | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
    executor: Executor | None = None,
    registry: Registry | None = None,
) -> Result:
    """Select embeddings to concatenate, fit a head on them, and estimate the gain by nested cross-validation.

    Args:
        candidates: Embeddings, each `(rows, width)`: a dict by name, a list, one array `(candidates, rows, width)`,
            paths and globs, or the return value of `embed`.
        head: The model fitted on the embeddings: a name, a mapping, a `Head`, a scikit-learn estimator or a Keras
            model. Default: `"linear"`.
        pred: The names of the embedding columns. Default: inferred.
        cluster: The address of a trusted Dask scheduler, whose workers fit the heads.

    The other arguments are as in `blend`.

    Returns:
        A `Result`, as from `blend`. Its `predict` takes the embeddings of new rows.

    Examples:
        >>> import ensembler, numpy as np
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(2, size=200)
        >>> embeddings = {name: y[:, None] / 2 + rng.normal(size=(200, 8)) for name in ("cnn", "vit")}
        >>> result = ensembler.concat(embeddings, y, metric="log_loss", holdout=0)
        >>> sorted(result.weights), result.predict_labels(embeddings).shape
        (['cnn', 'vit'], (200,))
    """
    return run_job("concat", **locals())


@reject_unknown_keywords
def compare(
    before: Result | PathArgument,
    after: Result | PathArgument,
    *,
    metric: MetricLike | None = None,
    registry: Registry | None = None,
) -> Comparison:
    """Test whether one run's final model beats another's, by pairing their held-out predictions row by row.

    Args:
        before, after: Results or run directories, with the same rows, labels, sample weights and metric. Their row
            order, folds, seeds, candidates and strategies may differ.
        metric: The metric of both runs. It is needed only if neither can restore it, as for a saved run's function.
        registry: As in `run`.

    Returns:
        A `Comparison`: the `gain` of `after`, its `gain_interval` and `verdict`, and the members that changed.

    Raises:
        InputError: If the runs have different rows, labels or metrics, or one has no held-out predictions.

    Examples:
        >>> import ensembler, numpy as np
        >>> rng = np.random.default_rng(0)
        >>> y = rng.normal(size=200)
        >>> cnn, vit = y + rng.normal(size=(2, 200))
        >>> before = ensembler.blend({"cnn": cnn}, y, metric="rmse")
        >>> comparison = ensembler.compare(before, ensembler.blend({"cnn": cnn, "vit": vit}, y, metric="rmse"))
        >>> comparison.verdict, list(comparison.added)
        ('gain', ['vit'])
    """
    runs = open_compared_run(before, "`before`"), open_compared_run(after, "`after`")
    return compare_runs(*runs, _normalize_metric(metric), registry or _load_default_registry())


def _normalize_head(head: Any) -> Any:
    head = head() if isinstance(head, type) else head
    if hasattr(head, "get_params"):
        return {"use": "sklearn", "estimator": head}
    return {"use": "keras", "model": head} if callable(head) else head


def _normalize_metric(metric: Any) -> Any:
    metric = metric() if isinstance(metric, type) else metric
    return make_function_metric(metric) if isinstance(metric, Function) or callable(metric) else metric


def _normalize_search(search: Any) -> Any:
    """Accept a bare estimator as the `model` of a `stack`, at any depth."""
    if not isinstance(search, Mapping):
        return search
    is_stack = search.get("use") == "stack"
    return {
        key: _normalize_head(value) if is_stack and key == "model" else _normalize_search(value)
        for key, value in search.items()
    }


def run_job(
    job: str,
    candidates: Any,
    y: Any,
    metric: MetricLike,
    *,
    loader: Callable[..., Dataset] | None = None,
    sample_weight: Any = None,
    groups: Any = None,
    folds: Any = None,
    times: Any = None,
    columns: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    cancel: Event | None = None,
    executor: Executor | None = None,
    registry: Registry | None = None,
    **options: Any,
) -> Result:
    """Runs a blend or a concat with any of its `OPTION_ALIASES`. `loader` replaces the default in-memory loader."""
    if isinstance(y, str | PathLike):
        options["labels"], y = y, None
    check_option_names(job, options, filter_job_options(OPTION_ALIASES, job))
    document = build_document(_normalize_options({"metric": metric, **options}), str)
    registry, execution = registry or _load_default_registry(), ExecutionOptions(progress, cancel, executor)
    sample_metadata = {"weights": sample_weight, "groups": groups, "folds": folds, "times": times, "columns": columns}

    paths = memory_loader.as_path_list(candidates)
    if paths and y is None and all(values is None for values in sample_metadata.values()):
        document.set_value(("candidates", "use"), SOURCE_BY_JOB[job], "")
        document.set_value(("candidates", "files"), paths, "")
        return run_recipe(validate_document(Recipe, document, registry), overwrite, execution)

    recipe: Any = validate_document(
        InMemoryBlendSettings if job == "blend" else InMemoryConcatSettings, document, registry
    )
    load: Callable[..., Dataset] = loader or (
        memory_loader.load_prediction_pool if job == "blend" else pool_loader.load_embedding_pool
    )

    def load_inputs() -> tuple[Dataset, Settings]:
        loader_options = {"submission": recipe.submission, **sample_metadata, **dict(recipe.candidates)}
        return load(candidates, y, recipe.labels, recipe.metric.requirements, **loader_options), recipe

    return execute_run(load_inputs, recipe, overwrite, execution)


def _normalize_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the Python objects among the keyword arguments `options` to a recipe's values."""
    normalizers = {"metric": _normalize_metric, "head": _normalize_head, "search": _normalize_search}
    options = {name: normalizers[name](value) if name in normalizers else value for name, value in options.items()}
    if isinstance(options.get("positive"), bool | int | float | np.generic):
        options["positive"] = str(options["positive"])
    if options.get("classes") is not None:
        options["classes"] = [str(name) for name in np.asarray(options["classes"]).tolist()]
    return convert_paths_to_strings(options)


def _load_default_registry() -> Registry:
    registry = Registry.installed()
    for message in registry.load_errors:
        warnings.warn(message, stacklevel=4)
    return registry
