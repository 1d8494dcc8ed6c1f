"""Imports of the packages that an optional extra installs."""

from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ensembler.errors import RecipeError
from ensembler.utils.messages import summarize_error


def _format_install_hint(extra: str) -> str:
    return f"Install the extra `{extra}`, as in `pip install '.[{extra}]'`."


def require_extra(modules: Iterable[str], extra: str, feature: str) -> None:
    """Raise a `RecipeError` that names `feature` and `extra` unless all `modules` are installed. None is imported."""
    if missing_modules := [module for module in modules if find_spec(module) is None]:
        raise RecipeError(f"{feature} needs {', '.join(missing_modules)}. {_format_install_hint(extra)}")


def import_extra(module: str, extra: str, feature: str) -> Any:
    """Import and return `module`, or raise a `RecipeError` which says that `feature` needs the extra `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise RecipeError(
            f"{feature} needs {module}, which cannot be imported ({summarize_error(error)}). "
            f"{_format_install_hint(extra)}"
        ) from error
