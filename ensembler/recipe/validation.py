"""Validation of a recipe document, with error messages that name the file, line and key."""

import inspect
from collections.abc import Callable, Collection, Iterable
from functools import reduce, wraps
from typing import Any, ParamSpec, TypeVar, cast, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ensembler.errors import RecipeError, suggest_name
from ensembler.recipe.builtin import locate_recipe
from ensembler.recipe.schema import Recipe
from ensembler.recipe.yaml_document import KeyPath, RecipeDocument
from ensembler.registry import Registry

M = TypeVar("M", bound=BaseModel)
P = ParamSpec("P")
R = TypeVar("R")

MAX_RECIPE_ERRORS_SHOWN = 10


def check_option_names(function_name: str, names: Iterable[str], valid_names: Collection[str]) -> None:
    if unknown := min(set(names) - set(valid_names), default=None):
        raise RecipeError(f"{function_name}() has no option {unknown!r}. {suggest_name(unknown, valid_names)}")


def reject_unknown_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Decorator: an unknown keyword raises `RecipeError` with the closest match, instead of `TypeError`."""
    parameters = inspect.signature(function).parameters
    valid_names = [name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_POSITIONAL]

    @wraps(function)
    def call_checked(*args: P.args, **kwargs: P.kwargs) -> R:
        check_option_names(function.__name__, kwargs, valid_names)
        return function(*args, **kwargs)

    return call_checked


def read_recipe(
    recipe: str | dict[str, Any],
    overrides: Iterable[str],
    registry: Registry,
    out: str | None = None,
    trust: bool = False,
) -> Recipe:
    """A recipe from a path, a built-in recipe's name or a mapping."""
    document = RecipeDocument(recipe) if isinstance(recipe, dict) else open_recipe_file(recipe, trust)
    for override in overrides:
        document.apply_override(override)
    if out is not None:
        document.set_value(("out",), out, "")
    return validate_document(Recipe, document, registry)


def open_recipe_file(recipe: str, trust: bool) -> RecipeDocument:
    """A component's option `trust` lets it run code, so a file may set it only if the caller passes `trust` too."""
    document = RecipeDocument.from_file(locate_recipe(recipe))
    trust_paths = [keys for keys in document.locations if keys[:1] == ("candidates",) and keys[-1] == "trust"]
    for keys in () if trust else trust_paths:
        if str(reduce(lambda parent, key: parent[key], keys, cast(Any, document.values))).lower() != "false":
            raise RecipeError(
                f"{document.locations[keys]}: `trust` lets a model run its own code. If you trust this recipe and that "
                "model, pass --trust (trust=True in Python)."
            )
    return document


def validate_document(model: type[M], document: RecipeDocument, registry: Registry) -> M:
    try:
        return model.model_validate(document.values, context={"registry": registry})
    except ValidationError as validation_error:
        messages: dict[KeyPath, str] = {}
        for error in sorted(validation_error.errors(), key=lambda error: error["type"] != "extra_forbidden"):
            keys, field_names = _resolve_error_path(model, document.values, error, registry)
            location, key = document.get_location(keys), ".".join(map(str, keys))
            parts = (location, "" if location.lstrip("-") == key else key, _format_validation_error(error, field_names))
            messages.setdefault(keys, ": ".join(part for part in parts if part))
        raise RecipeError("\n".join(list(messages.values())[:MAX_RECIPE_ERRORS_SHOWN])) from None


def _format_validation_error(error: ErrorDetails, field_names: list[str]) -> str:
    value = error["input"]
    match error["type"]:
        case "extra_forbidden":
            hint = suggest_name(str(error["loc"][-1]), field_names) if field_names else "It takes no options."
            return f"there is no such key. {hint}"
        case "missing":
            return "this key is required."
        case "value_error":
            return str(error["ctx"]["error"])
        case "model_type":
            return f"expected a mapping; found {value!r:.80}."
    return f"{error['msg'].replace('Input should be', 'expected')}; found {value!r:.80}."


def _resolve_error_path(model: Any, value: Any, error: ErrorDetails, registry: Registry) -> tuple[KeyPath, list[str]]:
    """The error's key path without pydantic's union tags, and the field names of the innermost model."""
    keys: list[str | int] = []
    field_names: list[str] = []
    for key in error["loc"]:
        if model in registry.components:
            model = registry.get(model, value["use"] if isinstance(value, dict) else value)
        fields = getattr(model, "model_fields", {})
        is_present = key in value if isinstance(value, dict) else isinstance(value, list) and isinstance(key, int)
        if is_present or key in fields:
            keys.append(key)
            field_names, value = list(fields), value[key] if is_present else None
            model = _find_model_type(fields[key].annotation) if key in fields else model
    return tuple(keys), field_names


def _find_model_type(annotation: Any) -> Any:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_model_type, get_args(annotation))), None)
