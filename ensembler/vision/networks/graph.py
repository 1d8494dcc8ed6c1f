"""A Keras model as a flat list of layer calls, which can be re-executed or split. The model is not modified."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from ensembler.vision.base import Model, Tensor
from ensembler.vision.networks.keras_backend import keras


def get_functional_model(model: Any) -> Any:
    """Return the functional form of `model`, or None if it is a subclassed model or not a model."""
    if type(model) is keras.Sequential:
        return model._functional
    return model if type(model).__name__ == "Functional" else None


def list_nodes(graph: Any) -> list[Any]:
    """Return the calls of layers and operations in topological order."""
    depths = graph._nodes_by_depth
    return [node for depth in sorted(depths, reverse=True) for node in depths[depth] if not node.is_input]


def deduplicate_by_identity(objects: Iterable[Any]) -> list[Any]:
    """Compares by identity, since a variable's `==` compares values."""
    return list({id(item): item for item in objects}.values())


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer or an operation. `inputs` and `outputs` are tensor ids."""

    node: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def operation(self) -> Any:
        return self.node.operation

    @property
    def is_trainable(self) -> bool:
        return bool(getattr(self.operation, "trainable_weights", None))


@dataclass(frozen=True)
class LayerGraph:
    inputs: tuple[int, ...]
    calls: tuple[LayerCall, ...]
    outputs: tuple[int, ...]

    def run_calls(self, functions: Iterable[Callable[..., Any]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Execute the graph, replacing each call's operation with the corresponding function."""
        tensors = dict(zip(self.inputs, inputs, strict=True))
        for call, function in zip(self.calls, functions, strict=True):
            arguments = zip(call.node.input_tensors, call.inputs, strict=True)
            args, kwargs = call.node.arguments.fill_in(
                {id(tensor): tensors[tensor_id] for tensor, tensor_id in arguments}
            )
            tensors.update(zip(call.outputs, keras.tree.flatten(function(*args, **kwargs)), strict=True))
        return [tensors[tensor_id] for tensor_id in self.outputs]

    @property
    def trainable_layers(self) -> list[Any]:
        """The layers with trainable weights, in topological order."""
        return deduplicate_by_identity(call.operation for call in self.calls if call.is_trainable)

    def split_at_layers(self, layers: Sequence[Any]) -> tuple["LayerGraph", "LayerGraph"]:
        """Return the subgraph that does not depend on `layers`, and the remainder, which consumes its outputs."""
        selected, dependent_ids = set(map(id, layers)), set[int]()
        input_ids = {tensor_id for call in self.calls if id(call.operation) in selected for tensor_id in call.inputs}
        pads = (call for call in self.calls if isinstance(call.operation, keras.layers.ZeroPadding2D))
        # Padding moves to the suffix, so that the boundary tensors are smaller.
        selected |= {id(call.operation) for call in pads if call.outputs[0] in input_ids}
        prefix, suffix = list[LayerCall](), list[LayerCall]()
        for call in self.calls:
            is_dependent = id(call.operation) in selected or not dependent_ids.isdisjoint(call.inputs)
            (suffix if is_dependent else prefix).append(call)
            dependent_ids.update(call.outputs if is_dependent else ())
        boundary_ids = tuple(sorted({tensor_id for call in suffix for tensor_id in call.inputs} - dependent_ids))
        return LayerGraph(self.inputs, tuple(prefix), boundary_ids), LayerGraph(
            boundary_ids, tuple(suffix), self.outputs
        )


def flatten_model(model: Model) -> LayerGraph:
    """Nested models are inlined."""
    id_counter, calls = count(1), list[LayerCall]()

    def inline_graph(graph: Any, inputs: Sequence[int]) -> list[int]:
        tensor_ids = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for node in list_nodes(graph):
            input_ids = tuple(tensor_ids[id(tensor)] for tensor in node.input_tensors)
            if nested_model := get_functional_model(node.operation):
                output_ids = inline_graph(nested_model, input_ids)
            else:
                output_ids = [next(id_counter) for _ in node.outputs]
                calls.append(LayerCall(node, input_ids, tuple(output_ids)))
            tensor_ids.update(zip(map(id, node.outputs), output_ids, strict=True))
        return [tensor_ids[id(tensor)] for tensor in graph.outputs]

    outputs = inline_graph(get_functional_model(model), [0])
    return LayerGraph((0,), tuple(calls), tuple(outputs))
