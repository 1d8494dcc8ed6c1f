"""The type of a source's `backbones` option, which expands shorthands such as `hf:OWNER/NAME` or `model.keras`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from ensembler.data.options import Options
from ensembler.recipe.validation import validate_document
from ensembler.recipe.yaml_document import RecipeDocument
from ensembler.registry import Registry
from ensembler.vision.base import Backbone


class _BackboneField(Options):
    backbone: Backbone


def _expand_shorthand(value: Any, registry: Registry) -> Any:
    """Expand a shorthand that is the whole item, or the `use` of a mapping with more options."""
    if isinstance(value, Backbone):
        return value.model_validate(value)  # Its validators run again, since files and state may have changed.
    options = value if isinstance(value, dict) else {"use": value}
    for name, backbone_type in registry.components[Backbone].items():
        assert issubclass(backbone_type, Backbone)
        if (expanded := backbone_type.expand_shorthand(options.get("use"))) is not None:
            return {**expanded, **options, "use": name}
    return value


def _validate_backbones(value: Any, info: ValidationInfo) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    if not info.context:
        return items
    registry = info.context["registry"]
    documents = (RecipeDocument({"backbone": _expand_shorthand(item, registry)}) for item in items)
    return [validate_document(_BackboneField, document, registry).backbone for document in documents]


BackboneList = Annotated[tuple[Backbone, ...], BeforeValidator(_validate_backbones)]
"""One backbone or a list of them. Each is a name, a mapping with `use`, a `Backbone`, or a backbone's shorthand."""
