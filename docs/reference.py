"""Generates reference.md from the built-in components, and api.md from the public docstrings."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

import ensembler
from ensembler import Backbone, Registry, estimators, extend
from ensembler.data.field_descriptions import get_field_descriptions
from ensembler.registry import COMPONENT_KINDS
from ensembler.testing import check_component


def _format_option(name: str, field: FieldInfo, description: str | None) -> str:
    default = "required" if field.is_required() else to_jsonable_python(field.get_default(call_default_factory=True))
    default = default.get("use", default) if isinstance(default, dict) else default
    text = default if isinstance(default, str) else json.dumps(default)
    return f"`{name}` ({text})" + (f": {' '.join(description.split())}" if description else "")


def _format_options(model: type[BaseModel], excluded: set[str]) -> str:
    model.model_rebuild()
    descriptions = get_field_descriptions(model)
    return "<br>".join(
        _format_option(name, field, descriptions.get(name))
        for name, field in model.model_fields.items()
        if name not in excluded
    )


def _get_summary(value: object) -> str:
    return (inspect.getdoc(value) or "").partition("\n")[0].replace("|", "\\|")


def _generate_component_lines() -> Iterator[str]:
    registry = Registry()
    for entry_point in distribution("keras-ensembler").entry_points.select(group="ensembler"):
        registry.add(entry_point.load())
    yield "# Reference\n\nEvery built-in component, with its options and defaults. `reference.py` generates this page."
    for plural, kind in COMPONENT_KINDS.items():
        yield f"\n## {plural.title()}\n"
        shared = set(kind.model_fields) - {"value"}
        if kind is Backbone:
            shared |= {"weights", "seed", "config"}
            options = _format_options(registry.get(kind, "VGG16"), set())
            yield f"Each takes these, except that `keras` has no `weights`, `config` or `seed`:<br>{options}\n"
        elif shared:
            yield f"Each takes {_format_options(kind, set())}\n"
        yield "| Name | Description | Options |\n|---|---|---|"
        for name, component in registry.components[kind].items():
            yield f"| `{name}` | {_get_summary(component)} | {_format_options(component, shared)} |"


def _format_signature(name: str, function: Callable[..., Any]) -> str:
    """The signature without annotations, whose text differs between Python versions."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return f"{name}{inspect.Signature(parameters)}"


def _format_docstring(value: object) -> str:
    """The prose as Markdown, and from the first section such as `Args:` on, as preformatted text."""
    prose, *sections = re.split(r"^(?=\w+:$)", inspect.getdoc(value) or "", maxsplit=1, flags=re.MULTILINE)
    return "".join([f"\n{prose.strip()}" if prose else "", *(f"\n\n```text\n{text}\n```" for text in sections)])


def _generate_member_lines(cls: type) -> Iterator[str]:
    for name, member in dict(vars(cls)).items():
        member = getattr(member, "__func__", member)
        if name.startswith(("_", "model_", "set_")) or not inspect.getdoc(member):
            continue
        if isinstance(member, property | cached_property):
            yield f"\n#### `{cls.__name__}.{name}`\n{_format_docstring(member)}"
        elif inspect.isfunction(member):
            yield f"\n#### `{cls.__name__}.{_format_signature(name, member)}`\n{_format_docstring(member)}"


def _generate_api_lines() -> Iterator[str]:
    yield "# Python reference\n\n`reference.py` generates this page from the docstrings."
    classes = [
        value for name, value in vars(estimators).items() if re.fullmatch(r"[A-Z]\w+(Classifier|Regressor)", name)
    ]
    sections = {
        "ensembler": [getattr(ensembler, name) for name in sorted(ensembler.__all__, key=str.swapcase)],
        "ensembler.estimators": classes,
        "ensembler.testing": [check_component],
    }
    for module_name, values in sections.items():
        yield f"\n## `{module_name}`"
        for value in values:
            if inspect.isfunction(value):
                signature = _format_signature(value.__name__, value)
                yield f"\n### `{value.__name__}`\n\n```text\n{signature}\n```\n{_format_docstring(value)}"
            elif inspect.isclass(value):
                yield f"\n### `{value.__name__}`\n{_format_docstring(value)}"
                yield from _generate_member_lines(value)
    yield "\n## `ensembler.extend`\n\n| Name | Description |\n|---|---|"
    for name in extend.__all__:
        value = getattr(extend, name)
        is_documented = getattr(value, "__module__", "").startswith("ensembler.") and value.__doc__
        yield f"| `{name}` | {_get_summary(value) if is_documented else ''} |"


def generate_pages() -> dict[str, str]:
    """The text of each generated page, by file name."""
    pages = {"reference.md": _generate_component_lines(), "api.md": _generate_api_lines()}
    return {name: "\n".join(lines) + "\n" for name, lines in pages.items()}


if __name__ == "__main__":
    for file_name, page in generate_pages().items():
        Path(__file__).with_name(file_name).write_text(page)
