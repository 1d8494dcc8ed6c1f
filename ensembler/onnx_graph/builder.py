"""Assembles an ONNX model from operators and from other models."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import helper, numpy_helper

from ensembler.errors import InputError
from ensembler.utils.hashing import hash_array

OPSET_VERSION = 20
"""The first version with `Gelu`. ONNX Runtime has supported it since 1.17."""
IR_VERSION = 9
MAX_MODEL_BYTES = 2**31 - 1
"""The limit of a Protocol Buffers message."""
_FATAL_LOG_LEVEL = 4
"""ONNX Runtime raises its errors as exceptions, so it need not log them too."""


class TensorSpec(NamedTuple):
    """An input or output of a model. A string in `shape` names a dynamic dimension."""

    name: str
    shape: tuple[int | str, ...]
    dtype: Any = np.float32

    def to_value_info(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, to_element_type(self.dtype), self.shape)


def to_element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class GraphBuilder:
    """A graph under construction. Tensors are identified by their names."""

    def __init__(self, inputs: Sequence[TensorSpec]) -> None:
        self.inputs = inputs
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._opset_versions = {"": OPSET_VERSION}
        self._counter = count()
        self._constant_byte_count = 0

    def add_constant(self, value: Any, dtype: Any = None) -> str:
        """Constants are named by their content, so equal weights are stored once."""
        array = np.asarray(value, dtype)
        if (name := f"{array.dtype}{list(array.shape)}/{hash_array(array)}") not in self._constants:
            self._constants[name] = numpy_helper.from_array(array, name)
            self._constant_byte_count += array.nbytes
        return name

    def add_multi_output_node(self, operator: str, output_count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """Each input is a tensor's name, a constant array, or Python integers, which become an int64 constant."""
        names = [
            value if isinstance(value, str) else self.add_constant(value, getattr(value, "dtype", np.int64))
            for value in inputs
        ]
        outputs = [f"{operator}/{next(self._counter)}" for _ in range(output_count)]
        self._nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.add_multi_output_node(operator, 1, *inputs, **attributes)[0]

    def add_alias(self, tensor: str, name: str) -> None:
        self._nodes.append(helper.make_node("Identity", [tensor], [name]))

    def build_subgraph(self, add_nodes: Callable[[], Sequence[str]]) -> onnx.GraphProto:
        """Return a branch of an `If`, with the nodes that `add_nodes` adds and the tensors that it returns."""
        start = len(self._nodes)
        outputs = [helper.make_empty_tensor_value_info(self.add_node("Identity", tensor)) for tensor in add_nodes()]
        nodes, self._nodes = self._nodes[start:], self._nodes[:start]
        return helper.make_graph(nodes, "branch", [], outputs)

    def add_model(self, model: onnx.ModelProto, inputs: Sequence[str]) -> list[str]:
        """Apply a copy of `model` to `inputs`, and return its outputs."""
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        if any(not entry.domain and entry.version != OPSET_VERSION for entry in model.opset_import):
            model = onnx.version_converter.convert_version(model, OPSET_VERSION)
        graph, prefix = model.graph, f"model{next(self._counter)}/"
        tensors = {weight.name: self.add_constant(numpy_helper.to_array(weight)) for weight in graph.initializer}
        tensors |= zip([entry.name for entry in graph.input if entry.name not in tensors], inputs, strict=True)

        def rename_tensor(name: str) -> str:
            return tensors.get(name, name and prefix + name)  # An empty name is an omitted operand.

        for node in map(deepcopy, graph.node):
            _rename_tensors(node, rename_tensor)
            self._nodes.append(node)
        domains = {node.domain for node in graph.node if node.domain}
        self._opset_versions |= {entry.domain: entry.version for entry in model.opset_import if entry.domain in domains}
        return [rename_tensor(entry.name) for entry in graph.output]

    def build_model(self, tensors: Sequence[str], outputs: Sequence[TensorSpec]) -> onnx.ModelProto:
        """Return the model that gives `tensors` as its `outputs`."""
        if self._constant_byte_count > MAX_MODEL_BYTES:
            raise InputError(
                f"The weights take {self._constant_byte_count / 2**30:.1f} GiB, and one ONNX file holds at most 2. "
                "Use fewer members, fewer folds or smaller backbones."
            )
        for tensor, output in zip(tensors, outputs, strict=True):
            self.add_alias(tensor, output.name)
        input_infos, output_infos = ([spec.to_value_info() for spec in specs] for specs in (self.inputs, outputs))
        graph = helper.make_graph(self._nodes, "main", input_infos, output_infos, list(self._constants.values()))
        opsets = [helper.make_opsetid(*entry) for entry in self._opset_versions.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="ensembler")


def _rename_tensors(node: onnx.NodeProto, rename_tensor: Callable[[str], str]) -> None:
    """Recurse into subgraphs, which `onnx.compose.add_prefix` does incorrectly if they are nested."""
    node.name = ""
    node.input[:], node.output[:] = (list(map(rename_tensor, names)) for names in (node.input, node.output))
    for subgraph in (attribute.g for attribute in node.attribute):
        for entry in (*subgraph.input, *subgraph.output, *subgraph.initializer, *subgraph.value_info):
            entry.name = rename_tensor(entry.name)
        for inner_node in subgraph.node:
            _rename_tensors(inner_node, rename_tensor)


def create_session(model: onnx.ModelProto, options: Any = None) -> Any:
    """Load `model` in ONNX Runtime, on the CPU."""
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_LOG_LEVEL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def optimize_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants and batch normalization, and cancel transposes. The basic level adds only standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "optimized.onnx"))
        create_session(model, options)
        return onnx.load(options.optimized_model_filepath)
