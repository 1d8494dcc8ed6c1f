"""The command line. Nothing slow is imported, so that `--help` is instant."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import NoReturn

from ensembler.data.option_aliases import (
    FIT_INPUT_OPTIONS,
    FIT_MODEL_OPTIONS,
    INPUT_OPTIONS,
    RUNTIME_OPTIONS,
    SEARCH_OPTIONS,
    OptionAlias,
    filter_job_options,
    format_flag,
)
from ensembler.errors import RecipeError

LISTABLE_KINDS = ("metrics", "strategies", "sources", "heads", "backbones", "views", "recipes")


class UsageError(RecipeError):
    """Its message follows the command's usage."""


class _CommandParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise UsageError(message)


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    parser = _build_parser()
    arguments, unparsed = parser.parse_known_args(argv)
    # argparse needs contiguous positional arguments, but these may also follow an option.
    positionals = getattr(arguments, "overrides", getattr(arguments, "paths", None))
    if unparsed and (positionals is None or any(argument.startswith("-") for argument in unparsed)):
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    if positionals is not None:
        positionals += unparsed
    return arguments


def _build_parser() -> ArgumentParser:
    parser = _CommandParser(
        prog="ensembler",
        description="Find which models to combine, how, and whether the gain is real.",
        epilog="To see it work: ensembler run quickstart",
    )
    parser.add_argument("--version", action="version", version=version("keras-ensembler"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, description: str) -> ArgumentParser:
        subparser = commands.add_parser(name, help=description, description=description, allow_abbrev=False)
        subparser.add_argument("--json", action="store_true", help="print one JSON object, and nothing else")
        if name not in ("cp", "cache"):
            plugin_help = "run this Python file, and use its components or metric functions; repeat it for several"
            subparser.add_argument("--plugin", metavar="FILE", action="append", default=[], help=plugin_help)
        return subparser

    fit = add_command("fit", "fit and check a predictor for a directory of images or a table, with automatic choices")
    fit.add_argument("path", metavar="PATH", help="a directory of images, or a table of text, images and numbers")
    _add_job_arguments(fit, {"inputs": FIT_INPUT_OPTIONS, "model": FIT_MODEL_OPTIONS, "runtime": RUNTIME_OPTIONS})

    run = add_command("run", "run a recipe")
    _add_recipe_arguments(run)
    run.add_argument("--out", metavar="DIR", help="the output directory (default: the recipe's, or else runs/NAME)")
    run.add_argument("--overwrite", action="store_true", help="replace an earlier run")
    _add_search_arguments(add_command("blend", "blend files of out-of-fold predictions"), "blend")
    _add_search_arguments(
        add_command("concat", "choose which embedding files to concatenate, and fit a head on them"), "concat"
    )

    embed = add_command("embed", "turn a recipe's images into one .npy file for each backbone and view")
    _add_recipe_arguments(embed)
    embed.add_argument("--out", metavar="DIR", required=True, help="the directory for the embeddings")
    embed.add_argument("--overwrite", action="store_true", help="replace earlier embeddings")

    inspect = add_command("inspect", "show how the files are interpreted, and every error in them")
    _add_path_arguments(inspect)
    inspect.add_argument("--metric", metavar="NAME", help="for the scores (default: accuracy or rmse)")
    _add_option_group(inspect, "inputs", INPUT_OPTIONS)

    compare = add_command("compare", "test whether one run is better than another on their held-out rows")
    compare.add_argument("before", metavar="RUN_A", help="the directory of the earlier run")
    compare.add_argument("after", metavar="RUN_B", help="the directory of the later run; a gain means it is better")

    predict = add_command("predict", "apply a saved ensemble to new predictions, embeddings, images or table rows")
    predict.add_argument("directory", metavar="DIR", help="the directory of a run")
    _add_path_arguments(predict)
    predict.add_argument("--out", metavar="FILE", required=True, help="the CSV or .parquet file to write")
    predict.add_argument("--sample-submission", metavar="FILE", help=INPUT_OPTIONS["sample_submission"].help)
    coverage_help = "add conformal intervals or sets that contain this fraction of the labels, such as 0.9"
    predict.add_argument("--coverage", metavar="FRACTION", type=float, help=coverage_help)

    export = add_command("export", "write a run as one ONNX or Keras model, checked against predict")
    export.add_argument("directory", metavar="DIR", help="the directory of a run")
    export.add_argument("--out", metavar="FILE", required=True, help="the .onnx or .keras file to write")
    for subparser, options in (
        (run, RUNTIME_OPTIONS),
        (embed, RUNTIME_OPTIONS),
        (predict, {"device": RUNTIME_OPTIONS["device"]}),
    ):
        _add_option_group(subparser, "runtime", options)
    for subparser in (predict, export):
        subparser.add_argument(
            "--trust", action="store_true", help="allow a head or backbone that is saved as a pickle"
        )
        subparser.add_argument("--overwrite", action="store_true", help="replace the file")

    _add_recipe_arguments(add_command("validate", "check a recipe without running it"))
    add_command("ls", "list components and built-in recipes").add_argument("kind", nargs="?", choices=LISTABLE_KINDS)
    copy = add_command("cp", "copy a built-in recipe and its data, to edit")
    copy.add_argument("recipe", metavar="RECIPE")
    copy.add_argument("destination", metavar="DEST", nargs="?", default=".", help="a directory or a .yaml file")
    add_command("schema", "print the JSON Schema of recipes")
    add_command("cache", "show or clear the cache").add_argument("action", nargs="?", choices=("show", "clear"))
    return parser


def _add_search_arguments(parser: ArgumentParser, job: str) -> None:
    _add_path_arguments(parser)
    metric_help = "see `ensembler ls metrics`; with options, '{use: ndcg, k: 5}'; or a function of a --plugin file"
    parser.add_argument("--metric", metavar="NAME", required=True, help=metric_help)
    groups = {"inputs": INPUT_OPTIONS, "search": SEARCH_OPTIONS, "runtime": RUNTIME_OPTIONS}
    _add_job_arguments(parser, {title: filter_job_options(options, job) for title, options in groups.items()})


def _add_job_arguments(parser: ArgumentParser, option_groups: Mapping[str, Mapping[str, OptionAlias]]) -> None:
    parser.add_argument("--out", metavar="DIR", required=True, help="the directory for the results")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier run")
    for title, options in option_groups.items():
        _add_option_group(parser, title, options)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="any recipe key, such as calibrate=false"
    )


def _add_recipe_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a path, or a built-in recipe's name")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as holdout=10")
    parser.add_argument("--trust", action="store_true", help="allow the recipe to run a model's own code")


def _add_path_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="+", help="files, directories or globs")


def _add_option_group(parser: ArgumentParser, title: str, options: Mapping[str, OptionAlias]) -> None:
    group = parser.add_argument_group(title)
    for name, option in options.items():
        flag = format_flag(name)
        if option.metavar is None:
            group.add_argument(flag, action="store_true", default=None, help=option.help)
        elif option.metavar in ("GLOB", "BACKBONE"):  # The shell may have expanded a glob.
            group.add_argument(flag, dest=name, metavar=option.metavar, nargs="+", action="extend", help=option.help)
        else:
            action = "append" if option.is_repeatable else "store"
            group.add_argument(flag, metavar=option.metavar, action=action, help=option.help)
