"""Contract checks for components, to call from a plugin's tests. They need no test framework."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
from pydantic import ValidationError

from ensembler.data.component import Component
from ensembler.data.options import RecipeString
from ensembler.errors import PluginError
from ensembler.io.source import Source
from ensembler.probing.probe import Head
from ensembler.recipe.schema import build_json_schema
from ensembler.registry import COMPONENT_KINDS, Registry
from ensembler.scoring.metric import Metric
from ensembler.search.strategy import Strategy
from ensembler.testing import head_checks, metric_checks, strategy_checks, synthetic_data, vision_checks
from ensembler.testing.assertions import enforce_rule, require_condition
from ensembler.vision.base import Backbone, View
from ensembler.vision.encoder import Encoder

__all__ = ["check_component"]


def check_component(component: Component | type[Component]) -> None:
    """Check a metric, strategy, head, source, backbone, encoder or view against its contract.

    Args:
        component: An instance or a class. A class is instantiated with its defaults and the first of each field's
            `examples`, where the paths `oof`, `embeddings`, `images`, `train.csv`, `backbone.keras` and `head.keras`
            resolve to generated sample data. A source must load its labels from its own data.

    Raises:
        PluginError: For the first rule that the component violates.
    """
    component_class = component if isinstance(component, type) else type(component)
    try:
        with TemporaryDirectory() as directory:
            registry = _build_registry(component_class)
            instance = (
                _build_example_instance(component_class, Path(directory), registry)
                if isinstance(component, type)
                else component
            )
            with enforce_rule("it must be picklable, for workers"):
                cloudpickle.dumps(instance)
            _run_contract_checks(instance, registry)
    except PluginError as error:
        raise PluginError(f"{component_class.__name__} breaks its contract: {error}") from error


def _build_registry(component_class: type[Component]) -> Registry:
    base_class = next((kind for kind in COMPONENT_KINDS.values() if issubclass(component_class, kind)), None)
    require_condition(
        base_class, f"it must subclass one of {', '.join(kind.__name__ for kind in COMPONENT_KINDS.values())}"
    )
    isolated_registry, registry = Registry(), Registry.installed()
    isolated_registry.add(component_class)
    with enforce_rule("its options must have a JSON Schema"):
        build_json_schema(isolated_registry)
    for kind, components in isolated_registry.components.items():
        registry.components[kind] |= components
    return registry


def _build_example_instance(component_class: type[Component], directory: Path, registry: Registry) -> Component:
    def resolve_example(value: Any) -> Any:
        if not (isinstance(value, str) and value in synthetic_data.SAMPLE_FILE_WRITERS):
            return value
        synthetic_data.SAMPLE_FILE_WRITERS[value](directory / value)
        path = RecipeString(value)
        path.directory = directory
        return path

    options = {
        name: resolve_example(field.examples[0])
        for name, field in component_class.model_fields.items()
        if field.examples
    }
    try:
        return component_class.model_validate(options, context={"registry": registry})
    except ValidationError as error:
        raise PluginError(
            f"it has required options. Pass an instance, or give its fields `examples`. {error}"
        ) from None


def _run_contract_checks(component: Component, registry: Registry) -> None:
    match component:
        case Metric():
            metric_checks.check_metric(component)
        case Head():
            head_checks.check_head(component)
        case Strategy():
            strategy_checks.check_strategy(component, registry)
        case Source():
            strategy_checks.check_source(component)
        case Encoder():
            vision_checks.check_encoder(component)
        case Backbone():
            vision_checks.check_backbone(component)
        case View():
            vision_checks.check_view(component)
