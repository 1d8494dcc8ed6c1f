"""The base class of everything that a recipe can name."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from pydantic import ModelWrapValidatorHandler, ValidationInfo, model_serializer, model_validator

from ensembler.data.options import Options

_BUILT_IN_PACKAGES = ("ensembler", "ensembler_plugins")


class Component(Options):
    """A plugin that a recipe can name: a frozen pydantic model whose fields are its options."""

    name: ClassVar[str]

    def __hash__(self) -> int:
        """Hash by type: components are keys of JAX's compilation cache, and an option may be an unhashable list."""
        return hash(type(self))

    @model_validator(mode="wrap")
    @classmethod
    def _resolve_from_registry(cls, value: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        """Resolve `name` or `{use: name, ...options}` in the registry, for a field typed as a plugin base class."""
        if Component not in cls.__bases__ or isinstance(value, cls) or not info.context:
            return handler(value)
        options = dict(value) if isinstance(value, dict) else {"use": value}
        if not isinstance(name := options.pop("use", None), str):
            raise ValueError("expected a name, or a mapping whose key 'use' gives one")
        return info.context["registry"].get(cls, name).model_validate(options, context=info.context)

    @model_serializer
    def _serialize_with_name(self) -> dict[str, Any]:
        return {"use": self.name, **self.dump_options()}

    def dump_options(self) -> dict[str, Any]:
        """Return the options to write to a saved recipe."""
        return dict(self)


def is_built_in(component: Component) -> bool:
    return type(component).__module__.partition(".")[0] in _BUILT_IN_PACKAGES
