"""The option table: each command-line flag and Python keyword, with its recipe key. `--help` imports this module."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class OptionAlias:
    """`key` is the dotted recipe key. A boolean flag has no `metavar`. A repeatable option takes a list."""

    key: str
    metavar: str | None = None
    help: str = ""
    is_repeatable: bool = False


INPUT_OPTIONS = {
    "labels": OptionAlias("labels.path", "FILE", "the labels file (default: read them from the candidates' files)"),
    "target": OptionAlias("labels.target", "COL", "the label column; repeat for several targets", True),
    "id": OptionAlias("labels.id", "COL", "the row id column; repeat for a composite key", True),
    "pred": OptionAlias("candidates.pred", "COL", "the prediction or embedding column; repeat for several", True),
    "test": OptionAlias("candidates.test", "GLOB", "the test set's files, paired with the candidates by name", True),
    "task": OptionAlias("labels.task", "TASK", "binary, multiclass, multilabel, regression or multitarget"),
    "positive": OptionAlias("labels.positive", "CLASS", "the positive class of single-column binary predictions"),
    "weight": OptionAlias("labels.weight", "COL", "the sample weight column"),
    "group": OptionAlias("labels.group", "COL", "the group column; no group is split across cross-validation folds"),
    "fold": OptionAlias("labels.fold", "COL", "a column of predefined cross-validation folds"),
    "time": OptionAlias("labels.time", "COL", "the time column, for time-series cross-validation"),
    "ignore_split_columns": OptionAlias(
        "labels.ignore_split_columns", None, "do not infer splits from columns named like fold, group or patient_id"
    ),
    "classes": OptionAlias("candidates.classes", "CLASS", "the class order of unnamed columns; repeat per class", True),
    "wide": OptionAlias("candidates.wide", None, "read each column of a table as a candidate"),
    "model_column": OptionAlias("candidates.model_column", "COL", "the column of model names in a long table", True),
    "exclude": OptionAlias("candidates.exclude", "GLOB", "leave out the candidates with these names or paths", True),
    "allow_partial": OptionAlias(
        "candidates.allow_partial", None, "accept candidates that look truncated or predict few of the rows"
    ),
    "log1p": OptionAlias("candidates.log1p", None, "convert predictions that were saved as log(1 + y)"),
    "logits": OptionAlias("candidates.logits", None, "convert logits to probabilities"),
    "skip_invalid": OptionAlias("candidates.skip_invalid", None, "skip invalid candidates, and list them"),
    "confirm_alignment": OptionAlias(
        "candidates.confirm_alignment", None, "accept the row and column order even if the values suggest another"
    ),
    "pred_scale": OptionAlias("candidates.scale", "X", "multiply the input predictions by X"),
    "sample_submission": OptionAlias("submission.sample", "FILE", "a template for the submission's columns and rows"),
    "scale": OptionAlias("submission.scale", "X", "multiply the submission's values by X"),
}
SEARCH_OPTIONS = {
    "search": OptionAlias("search", "NAME", "the search strategy (default: auto); see `ensembler ls strategies`"),
    "head": OptionAlias("head", "NAME", "the model fitted on embeddings (default: linear); see `ensembler ls heads`"),
    "holdout": OptionAlias("holdout", "K", "outer folds of the nested cross-validation (default: 5); 0 skips it"),
    "seed": OptionAlias("seed", "N", "the random seed for folds and bootstrap samples (default: 0)"),
    "space": OptionAlias("space", "SPACE", "the space in which to average: plain (default), logit, log or rank"),
    "max_members": OptionAlias("budget.members", "N", "the maximum number of ensemble members"),
    "max_cost": OptionAlias(
        "budget.cost", "X", "the members' maximum total cost; for images and text, milliseconds for one row"
    ),
    "prune": OptionAlias(
        "budget.prune", "N", "deliver a smaller ensemble if it is within N standard errors (default: 0; 1 for fit)"
    ),
    "time_limit": OptionAlias("budget.seconds", "SECONDS", "the total time limit of all searches"),
    "require": OptionAlias("budget.required", "NAME", "a candidate that must be a member; repeat for several", True),
    "fixed_weights": OptionAlias(
        "search.weights", "NAME=WEIGHT", "evaluate these weights instead of searching; repeat for each member", True
    ),
}
RUNTIME_OPTIONS = {
    "device": OptionAlias("device", "DEVICE", "cpu, gpu or gpu:N (default: a GPU if available)"),
    "cluster": OptionAlias("cluster", "ADDRESS", "a Dask scheduler, for distributed embedding, training and probing"),
}
OPTION_ALIASES = (
    {key: OptionAlias(key) for key in ("metric", "out", "budget", "calibrate", "thresholds", "umap")}
    | INPUT_OPTIONS
    | SEARCH_OPTIONS
    | RUNTIME_OPTIONS
)
"""The options of `blend` and `concat`."""
UNSUPPORTED_OPTIONS = {
    "blend": {"head", "cluster"},
    "concat": {
        *("classes", "wide", "model_column", "allow_partial", "log1p", "logits"),
        *("skip_invalid", "confirm_alignment", "pred_scale", "space"),
    },
}
SOURCE_BY_JOB = {"blend": "predictions", "concat": "embeddings"}
EMBED_OPTIONS = (
    {
        name: OptionAlias(f"candidates.{name}")
        for name in ("use", "path", "test", "backbones", "views", "train", "skip_invalid", "pixel_range", "background")
    }
    | {name: alias for name, alias in INPUT_OPTIONS.items() if alias.key.startswith("labels.")}
    | RUNTIME_OPTIONS
)
COLUMN_OPTIONS = {
    "text": OptionAlias("candidates.text", "COL", "a text column; repeat for several (default: inferred)", True),
    "image": OptionAlias("candidates.image", "COL", "a column of image paths (default: inferred)", True),
    "tabular": OptionAlias("candidates.tabular", "COL", "a column of numbers or categories (default: inferred)", True),
}
"""The options of the `table` source."""
FIT_INPUT_OPTIONS = {
    **{name: alias for name, alias in INPUT_OPTIONS.items() if alias.key.startswith("labels.")},
    "labels": OptionAlias("labels.path", "FILE", "a table of image names or row ids, and their labels"),
    **COLUMN_OPTIONS,
    "exclude": OptionAlias("candidates.exclude", "GLOB", "leave out a table's columns with these names", True),
    "test": OptionAlias("candidates.test", "PATH", "test images or a test table; scored if they have labels", True),
    "skip_invalid": OptionAlias("candidates.skip_invalid", None, "skip a directory's unreadable images, and list them"),
    "sample_submission": INPUT_OPTIONS["sample_submission"],
}
FIT_MODEL_OPTIONS = {
    "metric": OptionAlias("metric", "NAME", "see `ensembler ls metrics` (default: chosen from the labels)"),
    "backbones": OptionAlias(
        "candidates.backbones", "BACKBONE", "names, hf:OWNER/NAME, or .onnx or .keras files (default: chosen)", True
    ),
    "views": OptionAlias("candidates.views", "GRID", "such as '{size: [160, 224], flip: [false, true]}'"),
    **{name: alias for name, alias in SEARCH_OPTIONS.items() if name not in ("space", "fixed_weights")},
    "time_limit": OptionAlias("budget.seconds", "SECONDS", "the approximate total time, which limits the backbones"),
}
FIT_OPTIONS = {"out": OptionAlias("out")} | FIT_INPUT_OPTIONS | FIT_MODEL_OPTIONS | RUNTIME_OPTIONS


def format_flag(name: str) -> str:
    """Return the command-line flag of the keyword `name`."""
    return "--backbone" if name == "backbones" else "--" + name.replace("_", "-")


def filter_job_options(aliases: Mapping[str, OptionAlias], job: str) -> dict[str, OptionAlias]:
    return {name: alias for name, alias in aliases.items() if name not in UNSUPPORTED_OPTIONS[job]}
