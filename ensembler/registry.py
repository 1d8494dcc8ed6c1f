"""The registry of components, by kind and name, and plugin loading."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import entry_points
from os import PathLike
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import TypeVar, cast

import pluggy

from ensembler import hookspecs
from ensembler.data.component import Component
from ensembler.errors import PluginError, RecipeError, suggest_name
from ensembler.io.source import Source
from ensembler.probing.probe import Head
from ensembler.scoring.callable_metric import Function, define_function_metric
from ensembler.scoring.function_arguments import get_parameters
from ensembler.scoring.metric import Metric
from ensembler.search.strategy import Strategy
from ensembler.utils import hashing
from ensembler.vision.base import Backbone, View

C = TypeVar("C", bound=Component)

_IMPORT_LOCK = threading.RLock()
_METRIC_HINT = "`ensembler ls metrics` lists them, and --plugin FILE adds the functions of a Python file."

COMPONENT_KINDS: Mapping[str, type[Component]] = {
    "metrics": Metric,
    "strategies": Strategy,
    "sources": Source,
    "heads": Head,
    "backbones": Backbone,
    "views": View,
}


class Registry:
    """`Registry()` is empty; `Registry.installed()` holds the components of every installed plugin."""

    def __init__(self) -> None:
        self.components: dict[type[Component], dict[str, type[Component]]] = {
            kind: {} for kind in COMPONENT_KINDS.values()
        }
        self.plugins: dict[type[Component], str] = {}
        """The plugin that each component came from."""
        self.functions: dict[str, dict[str, Function]] = {}
        """By name and then by plugin, the functions that `get` offers as metrics. Some may be mere helpers."""
        self.load_errors: list[str] = []
        """An error message for each plugin that failed to load."""

    @classmethod
    def installed(cls, *files: str | PathLike[str]) -> Registry:
        """A new registry of the installed plugins and of the Python `files`, which are executed."""
        registry = cls()
        for entry_point in sorted(entry_points(group="ensembler"), key=lambda entry_point: entry_point.name):
            registry._load_plugin(
                f"{entry_point.name} ({entry_point.dist.name})" if entry_point.dist else entry_point.name,
                entry_point.load,
            )
        for file in files:
            registry.add(_import_plugin_file(Path(file)), str(file))
        return registry

    def add(self, plugin: object, name: str | None = None) -> None:
        """Register a component class, or a module or object that implements hooks.

        For a module without hooks, the component classes that it defines with a `name` are registered. A module's
        public functions and `Function` objects can be named as metrics.
        """
        name = name or str(getattr(plugin, "__name__", type(plugin).__name__))
        components, functions = _collect_components(plugin), _find_functions(plugin)
        if not (components or functions):
            raise PluginError(
                f"{name} has no components. Define a metric function, or subclass ensembler.Metric or another kind, "
                "with a `name`."
            )
        self._register_components(name, components)
        for function_name in functions.keys() - {component.name for kind, component in components if kind is Metric}:
            self.functions.setdefault(function_name, {})[name] = functions[function_name]

    def get(self, kind: type[C], name: str) -> type[C]:
        components, functions = self.components[kind], self.functions if kind is Metric else {}
        if name in functions:
            return cast(type[C], self._define_function_metric(name))
        if name not in components:
            message = (
                f"there is no {kind.__name__.lower()} named {name!r}. {suggest_name(name, components | functions)}"
            )
            hints = [_METRIC_HINT] if kind is Metric else []
            raise RecipeError(" ".join([message, *hints, *self.load_errors]))
        return cast(type[C], components[name])

    def _define_function_metric(self, name: str) -> type[Metric]:
        (plugin, function), *other_functions = self.functions[name].items()
        other_plugins = [other_plugin for other_plugin, _ in other_functions]
        if component := self.components[Metric].get(name):
            other_plugins.append(self.plugins[component])
        if other_plugins:
            raise RecipeError(
                f"{name!r} names both a function in {plugin} and a metric from {other_plugins[0]}. Rename the function."
            )
        return define_function_metric(function, name)

    def _load_plugin(self, name: str, load: Callable[[], object]) -> None:
        try:
            components = _collect_components(load())
        except (Exception, SystemExit) as error:  # Third-party code may raise anything.
            self.load_errors.append(
                f"The plugin {name} failed to load and was skipped: {type(error).__name__}: {error}"
            )
        else:
            self._register_components(name, components)

    def _register_components(self, plugin: str, components: list[tuple[type[Component], type[Component]]]) -> None:
        for kind, component in components:
            if (registered := self.components[kind].setdefault(component.name, component)) is not component:
                raise PluginError(
                    f"Two {kind.__name__.lower()} components are named {component.name!r}: one from the plugin "
                    f"{self.plugins[registered]} and one from {plugin}. Rename or uninstall one."
                )
            self.plugins.setdefault(component, plugin)


def _import_plugin_file(path: Path) -> ModuleType:
    """The module is named by its content hash, so an edited file is executed again and shadows no other module."""
    try:
        source = path.expanduser().read_bytes()
    except OSError as error:
        raise PluginError(f"{path}: cannot be read ({error.strerror}). Expected a Python file of components.") from None
    module = ModuleType(f"ensembler_file_{hashing.hash_bytes(source)}")
    module.__file__ = str(path.expanduser().absolute())
    with _IMPORT_LOCK:
        if (loaded_module := sys.modules.setdefault(module.__name__, module)) is not module:
            return loaded_module
        try:
            exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[module.__name__]
            line_numbers = [
                frame.lineno for frame in extract_tb(error.__traceback__) if frame.filename == module.__file__
            ]
            location = f"{path}, line {line_numbers[-1]}" if line_numbers else path
            raise PluginError(f"{location}: {type(error).__name__}: {error}") from error
    import cloudpickle

    cloudpickle.register_pickle_by_value(module)  # Workers cannot import it.
    return module


def _find_named_classes(module: object) -> list[type]:
    classes = (cls for cls in getattr(module, "__dict__", {}).values() if inspect.isclass(cls))
    return [cls for cls in classes if cls.__module__ == getattr(module, "__name__", None) and "name" in vars(cls)]


def _find_functions(module: object) -> dict[str, Function]:
    """Return a module's `Function` objects, and the public functions of two or more parameters that it defines."""
    if not isinstance(module, ModuleType):
        return {}
    return {
        name: value if isinstance(value, Function) else Function(value)
        for name, value in vars(module).items()
        if not name.startswith("_") and (isinstance(value, Function) or _is_metric_function(value, module))
    }


def _is_metric_function(value: object, module: ModuleType) -> bool:
    if not callable(value) or inspect.isclass(value):
        return False
    is_defined_here = isinstance(value, partial) or getattr(value, "__module__", None) == module.__name__
    return is_defined_here and len(get_parameters(value)) >= 2


def _collect_components(plugin: object) -> list[tuple[type[Component], type[Component]]]:
    """`(kind, component)` pairs. One plugin manager per plugin isolates its errors from the others."""
    manager = pluggy.PluginManager("ensembler")
    manager.add_hookspecs(hookspecs)
    if not inspect.isclass(plugin):
        manager.register(plugin)
    try:
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        raise PluginError(str(error)) from None
    components = [
        (kind, component)
        for plural, kind in COMPONENT_KINDS.items()
        for hook_result in getattr(manager.hook, f"ensembler_{plural}")()
        for component in hook_result
    ]
    if not manager.get_hookcallers(plugin):
        classes = [plugin] if inspect.isclass(plugin) else _find_named_classes(plugin)
        components = [(kind, cls) for cls in classes for kind in COMPONENT_KINDS.values() if issubclass(cls, kind)]
    for kind, component in components:
        if not (inspect.isclass(component) and issubclass(component, kind)):
            raise PluginError(f"{component!r} is not a subclass of ensembler.{kind.__name__}")
        if inspect.isabstract(component):
            raise PluginError(f"{component.__name__} lacks {', '.join(sorted(component.__abstractmethods__))}")
        if not isinstance(getattr(component, "name", None), str):
            raise PluginError(f"{component.__name__} has no `name` class attribute")
    return components
