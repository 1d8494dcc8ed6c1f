"""The subcommands. Each prints its output and returns the `--json` response. Slow imports are deferred."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ensembler.cache.directory import clear_all_caches, get_usage_by_directory
from ensembler.cli import output
from ensembler.cli.progress_bar import show_progress
from ensembler.data.option_aliases import FIT_OPTIONS, OPTION_ALIASES, SOURCE_BY_JOB, OptionAlias, format_flag
from ensembler.errors import InputError
from ensembler.recipe import builtin
from ensembler.recipe.schema import Recipe, build_json_schema
from ensembler.recipe.validation import read_recipe, validate_document
from ensembler.recipe.yaml_document import RecipeDocument, build_document
from ensembler.registry import COMPONENT_KINDS, Registry
from ensembler.utils.messages import pluralize

if TYPE_CHECKING:
    from ensembler.results.result import Result
    from ensembler.runtime.execution_options import ExecutionOptions

JsonResponse: TypeAlias = dict[str, Any]
_INSPECTED_FIELDS = (
    *("name", "files", "test_files", "matched_by"),
    *("id_column", "label_columns", "prediction_columns", "column_rule"),
)


def run_recipe_file(arguments: Namespace) -> JsonResponse:
    recipe = read_recipe(
        arguments.recipe, _collect_overrides(arguments), _load_registry(arguments), arguments.out, arguments.trust
    )
    if recipe.out is None:
        name = Path(arguments.recipe).stem
        directories = (Path("runs", f"{name}-{number}" if number > 1 else name) for number in count(1))
        recipe = recipe.model_copy(
            update={"out": str(next(path for path in directories if not path.exists()).absolute())}
        )
    return _run_and_print(recipe, arguments.overwrite)


def run_search(arguments: Namespace) -> JsonResponse:
    document = _build_cli_document(arguments)
    for setting in arguments.set:
        document.apply_override(setting)
    return _run_and_print(validate_document(Recipe, document, _load_registry(arguments)), arguments.overwrite)


def fit_predictor(arguments: Namespace) -> JsonResponse:
    from ensembler.fitting.planner import run_fit

    document = _build_option_document(arguments, FIT_OPTIONS)
    for setting in arguments.set:
        document.apply_override(setting)
    run = partial(run_fit, arguments.path, document, _load_registry(arguments), arguments.overwrite)
    return _call_and_print(run, Path(arguments.out).expanduser().absolute())


def embed_images(arguments: Namespace) -> JsonResponse:
    from ensembler import embedding

    options = {"out": arguments.out, "overwrite": arguments.overwrite, "registry": _load_registry(arguments)}
    with show_progress():
        embeddings = embedding.embed(arguments.recipe, *_collect_overrides(arguments), trust=arguments.trust, **options)
    widths = {name: values.shape[1] for name, values in embeddings.items()}
    output.print_embeddings(embeddings, widths, arguments.out)
    return {"out": arguments.out, "rows": len(embeddings.ids), "widths": widths, "notes": embeddings.notes}


def inspect_candidates(arguments: Namespace) -> JsonResponse:
    from ensembler.data.options import FileOptions
    from ensembler.io import file_loader
    from ensembler.pipeline import compute_candidate_scores

    registry, document = _load_registry(arguments), _build_cli_document(arguments)
    document.values.setdefault("metric", "accuracy")
    recipe = validate_document(Recipe, document, registry)
    assert isinstance(recipe.candidates, FileOptions)
    requirements = recipe.metric.requirements if arguments.metric else None
    inspection = file_loader.inspect_files(recipe.candidates, recipe.labels, recipe.submission, requirements)
    if inspection.dataset and not (arguments.metric or inspection.dataset.layout.is_classification):
        recipe = validate_document(Recipe, RecipeDocument({**document.values, "metric": "rmse"}), registry)
    scores = compute_candidate_scores(inspection.dataset, recipe) if inspection.dataset else {}
    output.print_inspection(inspection, recipe.metric.name, scores)
    if inspection.errors:
        raise InputError("\n".join(inspection.errors))
    candidates = [
        {key: getattr(candidate, key) for key in _INSPECTED_FIELDS} | {"score": scores.get(candidate.name)}
        for candidate in inspection.candidates
    ]
    return {
        "metric": recipe.metric.name,
        "notes": inspection.dataset and inspection.dataset.notes,
        "candidates": candidates,
    }


def compare_runs(arguments: Namespace) -> JsonResponse:
    from ensembler.api import compare

    comparison = compare(arguments.before, arguments.after, registry=_load_registry(arguments))
    output.print_text(str(comparison))
    return comparison.model_dump(mode="json")


def write_predictions(arguments: Namespace) -> JsonResponse:
    from ensembler.io import writers
    from ensembler.io.output_directory import RUN_FILES, check_output_file, write_file
    from ensembler.results.conformal import append_conformal_columns
    from ensembler.runtime.device import use_device

    result, out = _load_result(arguments), Path(arguments.out)
    model, held_out = (
        result.model,
        None if arguments.coverage is None else result.get_held_out_rows(arguments.directory),
    )
    input_paths = [Path(path) for path in (arguments.directory, *arguments.paths, arguments.sample_submission) if path]
    run_files = [Path(arguments.directory, name) for name in (*RUN_FILES, *model.record.files)]
    check_output_file(out, arguments.overwrite, [*input_paths, *run_files])
    with show_progress(), use_device(arguments.device or "auto"):
        inputs = model.read_inputs(list(map(Path, arguments.paths)), arguments.sample_submission)
        check_output_file(out, arguments.overwrite, inputs.input_paths)
        y_pred, layout = model.predict_inputs(inputs), model.record.layout
    table = (
        writers.build_submission_table(inputs, y_pred, layout)
        if inputs.template
        else writers.build_predictions_table(inputs, y_pred, layout)
    )
    if held_out:
        table = append_conformal_columns(table, held_out, y_pred, layout, arguments.coverage)
    write_file(out, table.write_parquet if out.suffix.lower() == ".parquet" else table.write_csv)
    output.print_text(f"Wrote {pluralize(len(table), 'row')} to {out}.")
    return {"out": out, "rows": len(table), "columns": table.columns}


def export_model(arguments: Namespace) -> JsonResponse:
    _load_result(arguments).export(arguments.out, arguments.overwrite)
    output.print_text(f"Wrote {arguments.out}.")
    return {"out": arguments.out}


def validate_recipe(arguments: Namespace) -> JsonResponse:
    recipe = read_recipe(arguments.recipe, arguments.overrides, _load_registry(arguments), trust=arguments.trust)
    output.print_text(f"{arguments.recipe} is valid (strategy: {recipe.search.name}, metric: {recipe.metric.name}).")
    return {"valid": True, "recipe": recipe.model_dump(mode="json")}


def list_components(arguments: Namespace) -> JsonResponse:
    registry = _load_registry(arguments)
    listing = {
        plural: {name: output.describe_component(component) for name, component in registry.components[kind].items()}
        for plural, kind in COMPONENT_KINDS.items()
    }
    listing["recipes"] = {name: builtin.read_description(path) for name, path in builtin.list_builtin_recipes().items()}
    listing = {kind: entries for kind, entries in listing.items() if arguments.kind in (None, kind)}
    for kind, entries in listing.items():
        output.print_listing(kind, entries)
    return listing


def copy_recipe(arguments: Namespace) -> JsonResponse:
    path = builtin.copy_recipe(arguments.recipe, Path(arguments.destination))
    output.print_text(f"Wrote {path}{', and its data beside it' if path.with_name(arguments.recipe).is_dir() else ''}.")
    return {"out": path}


def print_schema(arguments: Namespace) -> JsonResponse:
    print(json.dumps(json_schema := build_json_schema(_load_registry(arguments)), indent=1))
    return json_schema


def run_cache_action(arguments: Namespace) -> JsonResponse:
    if arguments.action == "clear":
        clear_all_caches()
    usage = get_usage_by_directory()
    for directory, (entries, size, limit) in usage.items():
        output.print_text(f"{directory}: {entries} entries, {size / 1e6:,.1f} MB (limit: {limit / 1e6:,.0f} MB)")
    return {
        str(directory): dict(zip(("entries", "bytes", "limit"), values, strict=True))
        for directory, values in usage.items()
    }


COMMAND_HANDLERS: dict[str, Callable[[Namespace], JsonResponse]] = {
    "fit": fit_predictor,
    "run": run_recipe_file,
    "blend": run_search,
    "concat": run_search,
    "embed": embed_images,
    "inspect": inspect_candidates,
    "compare": compare_runs,
    "predict": write_predictions,
    "export": export_model,
    "validate": validate_recipe,
    "ls": list_components,
    "cp": copy_recipe,
    "schema": print_schema,
    "cache": run_cache_action,
}


def _load_registry(arguments: Namespace) -> Registry:
    registry = Registry.installed(*arguments.plugin)
    for error in registry.load_errors:
        print(f"warning: {error}", file=sys.stderr)
    return registry


def _load_result(arguments: Namespace) -> "Result":
    from ensembler.results.result import Result, load

    result = load(arguments.directory, trust=arguments.trust, registry=_load_registry(arguments))
    if not isinstance(result, Result):
        raise InputError(
            f"{arguments.directory} holds a {type(result).__name__}, expected a result. Load it in Python."
        )
    return result


def _collect_overrides(arguments: Namespace) -> list[str]:
    runtime_options = {key: value for key in ("device", "cluster") if (value := getattr(arguments, key))}
    return [*arguments.overrides, *(f"{key}={json.dumps(value)}" for key, value in runtime_options.items())]


def _build_option_document(arguments: Namespace, aliases: Mapping[str, OptionAlias]) -> RecipeDocument:
    """A component with options, or a grid of views, is YAML as in a recipe."""
    options = {name: value for name, value in vars(arguments).items() if name in aliases}
    document = build_document(options, format_flag, aliases)
    for name in ("metric", "search", "head", "views"):
        if (options.get(name) or "").startswith(("{", "[")):
            document.apply_override(f"{aliases[name].key}={options[name]}")
    if any(backbone.startswith("{") for backbone in options.get("backbones") or ()):
        items = (item if item.startswith("{") else json.dumps(item) for item in options["backbones"])
        document.apply_override(f"{aliases['backbones'].key}=[{', '.join(items)}]")
    return document


def _build_cli_document(arguments: Namespace) -> RecipeDocument:
    document = _build_option_document(arguments, OPTION_ALIASES)
    document.set_value(("candidates", "use"), SOURCE_BY_JOB.get(arguments.command, "predictions"), "")
    document.set_value(("candidates", "files"), arguments.paths, "PATH")
    return document


def _run_and_print(recipe: Recipe, overwrite: bool) -> JsonResponse:
    from ensembler.pipeline import run_recipe

    assert recipe.out
    return _call_and_print(partial(run_recipe, recipe, overwrite), Path(recipe.out))


def _call_and_print(run: Callable[["ExecutionOptions"], "Result"], output_directory: Path) -> JsonResponse:
    from ensembler.io.output_directory import select_partial_run_directory
    from ensembler.runtime.execution_options import ExecutionOptions

    partial_run_directory = select_partial_run_directory(output_directory)
    with show_progress():
        result = run(ExecutionOptions())
    directory = partial_run_directory if result.record.interrupted else output_directory
    output.print_result(result.record, result.candidates or ())
    written = dict.fromkeys("".join(name.partition("/")[:2]) for name in result.files)
    output.print_text(f"Wrote {', '.join(['report.html', 'result.json', *written])} to {directory}")
    return {"out": str(directory), **json.loads((directory / "result.json").read_bytes())}
