"""Reads an ONNX model's inputs and outputs, and wraps the model in its preprocessing and pooling."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, numpy_helper

from ensembler.errors import InputError
from ensembler.extend import Array, Pooling, summarize_error
from ensembler_plugins.backbones.image_preprocessing import ColorTransform

_PREFIX = "model/"
"""Keeps the model's names apart from the added ones."""
_PADDING_PENALTY = 1e30


@dataclass(frozen=True)
class TensorSpec:
    """A graph's input or output. A dynamic axis is None, and `shape` is empty if the rank is unknown."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class GraphSignature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    data_files: tuple[Path, ...]
    """The files that hold external weights."""


def _load_model(path: Path, load_external_data: bool) -> onnx.ModelProto:
    try:
        return onnx.load(path, load_external_data=load_external_data)
    except Exception as error:  # protobuf, onnx and the file system have no common exception type.
        raise InputError(f"{path} cannot be read as an ONNX model: {summarize_error(error)}.") from error


def _describe_tensor(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor_type = value.type.tensor_type
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor_type.shape.dim)
    return TensorSpec(value.name, helper.tensor_dtype_to_np_dtype(tensor_type.elem_type or TensorProto.FLOAT), shape)


def read_signature(path: Path) -> GraphSignature:
    model = _load_model(path, load_external_data=False)
    if not all(output.type.tensor_type.shape.dim for output in model.graph.output):
        model = onnx.shape_inference.infer_shapes(model)
    weights = model.graph.initializer
    weight_names = {weight.name for weight in weights}
    locations = {entry.value for weight in weights for entry in weight.external_data if entry.key == "location"}
    return GraphSignature(
        tuple(_describe_tensor(value) for value in model.graph.input if value.name not in weight_names),
        tuple(map(_describe_tensor, model.graph.output)),
        tuple(path.parent / location for location in sorted(locations)),
    )


class GraphEditor:
    """Adds nodes around a model. Their operators have the same form in every opset from 7 on."""

    def __init__(self, path: Path) -> None:
        self._model = compose.add_prefix(_load_model(path, load_external_data=True), _PREFIX, inplace=True)
        self._nodes: list[onnx.NodeProto] = []
        self._input_node_count = 0

    def _add_node(self, operator: str, *inputs: str | Array, output: str = "", **attributes: Any) -> str:
        names = [
            value if isinstance(value, str) else self._add_node("Constant", value=numpy_helper.from_array(value))
            for value in inputs
        ]
        output = output or f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _replace_input(self, original: TensorSpec, replacement: onnx.ValueInfoProto, value: str) -> None:
        """Add the input `replacement`, and feed `value`, which is computed from it, to the input `original`."""
        inputs = self._model.graph.input
        inputs.remove(next(item for item in inputs if item.name == _PREFIX + original.name))
        inputs.append(replacement)
        dtype = helper.np_dtype_to_tensor_dtype(original.dtype)
        self._add_node("Cast", value, to=dtype, output=_PREFIX + original.name)
        self._input_node_count = len(self._nodes)

    def add_image_input(
        self, original: TensorSpec, size: tuple[int, int], colors: ColorTransform, is_channels_first: bool
    ) -> None:
        value = self._add_node("MatMul", "images", colors.matrix.astype(np.float32))
        value = self._add_node("Add", value, colors.offset.astype(np.float32))
        if is_channels_first:
            value = self._add_node("Transpose", value, perm=[0, 3, 1, 2])
        shape = [original.shape[0] or "batch", *size, 3]
        self._replace_input(original, helper.make_tensor_value_info("images", TensorProto.FLOAT, shape), value)

    def add_token_input(self, original: TensorSpec) -> None:
        shape = [original.shape[0] or "batch", original.shape[1] or "tokens"]
        replacement = helper.make_tensor_value_info(original.name, TensorProto.INT64, shape)
        self._replace_input(original, replacement, original.name)

    def _pool_features(self, value: str, pooling: Pooling, mask_input: str | None) -> str:
        """Reduce `(batch, features, ...)` over the trailing axes."""
        if pooling == "cls":
            return self._add_node("Gather", value, np.array([0], np.int64), axis=2)
        operator = "GlobalMaxPool" if pooling == "max" else "GlobalAveragePool"
        if not mask_input:
            return self._add_node(operator, value)
        mask = self._add_node("Cast", mask_input, to=TensorProto.FLOAT)
        mask = self._add_node("Reshape", mask, np.array([0, 1, -1], np.int64))
        if pooling == "max":
            padding = self._add_node("Sub", np.array(1, np.float32), mask)
            penalty = self._add_node("Mul", padding, np.array(_PADDING_PENALTY, np.float32))
            return self._add_node(operator, self._add_node("Sub", value, penalty))
        masked_mean = self._add_node(operator, self._add_node("Mul", value, mask))
        return self._add_node("Div", masked_mean, self._add_node(operator, mask))

    def serialize_model(
        self, output: TensorSpec, pooling: Pooling, is_channels_first: bool = False, mask_input: str | None = None
    ) -> bytes:
        """Pool `output` to `(batch, features)`, make that the only output, and return the model."""
        value, rank = self._add_node("Cast", _PREFIX + output.name, to=TensorProto.FLOAT), len(output.shape)
        if rank == 3 or (rank == 4 and not is_channels_first):
            value = self._add_node("Transpose", value, perm=[0, rank - 1, *range(1, rank - 1)])
        if rank > 2:
            value = self._pool_features(value, pooling, mask_input)
        self._add_node("Flatten", value, output="features")
        graph = self._model.graph
        for node in reversed(self._nodes[: self._input_node_count]):
            graph.node.insert(0, node)
        graph.node.extend(self._nodes[self._input_node_count :])
        del graph.output[:]
        graph.output.append(helper.make_tensor_value_info("features", TensorProto.FLOAT, [None, None]))
        if self._model.ByteSize() > onnx.checker.MAXIMUM_PROTOBUF:
            raise InputError("An ONNX backbone is limited to 2 GB. Pass a Python function that runs it instead.")
        return self._model.SerializeToString()
