"""For each JAX primitive, the rule that adds the equivalent ONNX operators to a graph.

A rule takes an `Equation` and the names of its operands, and returns the names of its results.
"""

import ast
from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

from ensembler.onnx_graph.builder import GraphBuilder, to_element_type

_SIZE_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul"}
_INT64_MIN = -(2**63)

_operator_primitive = Primitive("onnx_operator")
_operator_primitive.def_abstract_eval(lambda x, *_, shape, **__: jax.core.ShapedArray(shape, x.dtype))


def apply_operator(operator: str, x: Any, *operands: Any, shape: Sequence[Any] | None = None, **attributes: Any) -> Any:
    """Apply an ONNX operator inside a function that is being converted. By default, its result has the shape of `x`."""
    parameters = {"operator": operator, "shape": tuple(shape or x.shape), "attributes": tuple(attributes.items())}
    return _operator_primitive.bind(x, *operands, **parameters)


class Equation:
    """One application of a primitive, and the graph that receives its translation."""

    def __init__(self, graph: GraphBuilder, source: Any) -> None:
        self.graph, self.source, self.parameters, self.add_node = graph, source, source.params, graph.add_node
        self.input_shapes = [atom.aval.shape for atom in source.invars]
        self.shape, self.dtype = source.outvars[0].aval.shape, source.outvars[0].aval.dtype

    def require_support(self, condition: object, feature: str) -> None:
        if not condition:
            raise NotImplementedError(f"{self.source.primitive.name!r} with {feature}")

    def add_scalar(self, value: float) -> str:
        return self.graph.add_constant(value, self.dtype)

    def add_cast(self, x: str, dtype: Any) -> str:
        return self.add_node("Cast", x, to=to_element_type(dtype))

    def add_transpose(self, x: str, axes: Sequence[int]) -> str:
        return x if list(axes) == sorted(axes) else self.add_node("Transpose", x, perm=list(map(int, axes)))

    def add_reshape(self, x: str, shape: Sequence[Any]) -> str:
        """A constant shape is better for ONNX Runtime's optimizer, so a single dynamic size is written as -1."""
        static_shape = [-1 if jax.export.is_symbolic_dim(size) else size for size in shape]
        return self.add_node("Reshape", x, self.add_sizes(shape if static_shape.count(-1) > 1 else static_shape))

    def add_sizes(self, sizes: Sequence[Any]) -> str:
        """Return an int64 vector of `sizes`, which may be expressions in the inputs' dynamic dimensions."""
        if not any(map(jax.export.is_symbolic_dim, sizes)):
            return self.graph.add_constant(sizes, np.int64)
        expressions = [ast.parse(str(size), mode="eval").body for size in sizes]
        return self.add_node("Concat", *map(self._add_size, expressions), axis=0)

    def _add_size(self, expression: ast.expr) -> str:
        if isinstance(expression, ast.Name):
            spec = next(spec for spec in self.graph.inputs if expression.id in spec.shape)
            axis = spec.shape.index(expression.id)
            return self.add_node("Shape", spec.name, start=axis, end=axis + 1)
        if isinstance(expression, ast.BinOp) and (operator := _SIZE_OPERATORS.get(type(expression.op))):
            return self.add_node(operator, self._add_size(expression.left), self._add_size(expression.right))
        self.require_support(isinstance(expression, ast.Constant | ast.UnaryOp), f"the size {ast.unparse(expression)}")
        return self.graph.add_constant([ast.literal_eval(expression)], np.int64)


def _translate_directly(operator: str, equation: Equation, *operands: str) -> str:
    return equation.add_node(operator, *operands)


def _translate_bound(operator: str, equation: Equation, *operands: str) -> str:
    """ONNX Runtime fuses `Relu` and `Clip` into a convolution, but not `Max` and `Min`."""
    for atom, bound, x in zip(equation.source.invars, operands, reversed(operands), strict=True):
        if isinstance(atom, Literal) and not np.shape(atom.val) and equation.dtype == np.float32:
            if operator == "Min":
                return equation.add_node("Clip", x, equation.add_scalar(-np.inf), bound)
            if atom.val == 0:
                return equation.add_node("Relu", x)
    return equation.add_node(operator, *operands)


def _translate_reduction(operator: str, equation: Equation, x: str) -> str:
    return equation.add_node(operator, x, equation.parameters["axes"], keepdims=0, noop_with_empty_axes=1)


def _translate_select(equation: Equation, condition: str, *cases: str) -> str:
    equation.require_support(len(cases) == 2, "more than two cases")
    dtype = np.int32 if equation.dtype == bool else equation.dtype  # ONNX Runtime has no `Where` for booleans.
    values = [equation.add_cast(case, dtype) for case in reversed(cases)]
    return equation.add_cast(equation.add_node("Where", equation.add_cast(condition, bool), *values), equation.dtype)


def _translate_broadcast(equation: Equation, x: str) -> str:
    sizes = dict(zip(equation.parameters["broadcast_dimensions"], equation.input_shapes[0], strict=True))
    if new_axes := [axis for axis in range(len(equation.shape)) if axis not in sizes]:
        x = equation.add_node("Unsqueeze", x, new_axes)
    repeats = [1 if sizes.get(axis, 1) == size else size for axis, size in enumerate(equation.shape)]
    return x if all(size == 1 for size in repeats) else equation.add_node("Expand", x, equation.add_sizes(repeats))


def _translate_reshape(equation: Equation, x: str) -> str:
    return equation.add_reshape(equation.add_transpose(x, equation.parameters["dimensions"] or ()), equation.shape)


def _translate_iota(equation: Equation) -> str:
    axis = equation.parameters["dimension"]
    size = equation.add_node("Squeeze", equation.add_sizes([equation.shape[axis]]))
    indices = equation.add_cast(equation.add_node("Range", 0, size, 1), equation.dtype)
    indices = equation.add_reshape(indices, [-1] + [1] * (len(equation.shape) - axis - 1))
    return equation.add_node("Expand", indices, equation.add_sizes(equation.shape))


def _translate_slice(equation: Equation, x: str) -> str:
    parameters, shape = equation.parameters, equation.input_shapes[0]
    columns = parameters["start_indices"], parameters["limit_indices"], parameters["strides"] or (1,) * len(shape)
    slices = [
        (start, stop, axis, step)
        for axis, (start, stop, step) in enumerate(zip(*columns, strict=True))
        if (start, stop, step) != (0, shape[axis], 1)
    ]
    return equation.add_node("Slice", x, *map(equation.add_sizes, zip(*slices, strict=True))) if slices else x


def _add_window(equation: Equation, x: str, start: str, sizes: Sequence[Any], axes: Sequence[int]) -> str:
    """Slice `x` on `axes` from the vector `start`, which is clamped to keep a window of `sizes` inside `x`."""
    max_start = equation.add_sizes([equation.input_shapes[0][axis] - sizes[axis] for axis in axes])
    start = equation.add_node("Min", equation.add_node("Max", equation.add_cast(start, np.int64), 0), max_start)
    stop = equation.add_node("Add", start, equation.add_sizes([sizes[axis] for axis in axes]))
    return equation.add_node("Slice", x, start, stop, list(axes))


def _translate_dynamic_slice(equation: Equation, x: str, *indices: str) -> str:
    start = equation.add_node("Concat", *(equation.add_reshape(index, [1]) for index in indices), axis=0)
    return _add_window(equation, x, start, equation.shape, range(len(indices)))


def _translate_reverse(equation: Equation, x: str) -> str:
    axes = equation.parameters["dimensions"]
    return equation.add_node("Slice", x, [-1] * len(axes), [_INT64_MIN] * len(axes), axes, [-1] * len(axes))


def _translate_split(equation: Equation, x: str) -> list[str]:
    sizes, axis = equation.parameters["sizes"], int(equation.parameters["axis"])
    return equation.graph.add_multi_output_node("Split", len(sizes), x, equation.add_sizes(sizes), axis=axis)


def _translate_stack(equation: Equation, *operands: str) -> str:
    axis = equation.parameters["axis"]
    return equation.add_node("Concat", *(equation.add_node("Unsqueeze", x, [axis]) for x in operands), axis=axis)


def _translate_unstack(equation: Equation, x: str) -> list[str]:
    axis = equation.parameters["axis"]
    return [equation.add_node("Gather", x, index, axis=axis) for index in range(len(equation.source.outvars))]


def _translate_pad(equation: Equation, x: str, value: str) -> str:
    before, after, interior = zip(*equation.parameters["padding_config"], strict=True)
    equation.require_support(not any(interior), "interior padding")
    return equation.add_node("Pad", x, equation.add_sizes([*before, *after]), value)


def _translate_gather(equation: Equation, x: str, indices: str) -> str:
    """Supports one window, and advanced indexing, where each axis is indexed or taken whole. Indices are clamped."""
    numbers, (shape, index_shape) = equation.parameters["dimension_numbers"], equation.input_shapes
    batch_axes, indexed_axes = numbers.operand_batching_dims, numbers.start_index_map
    whole_axes = [axis for axis in range(len(shape)) if axis not in (*batch_axes, *indexed_axes)]
    sizes = equation.parameters["slice_sizes"]
    equation.require_support(all(sizes[axis] == shape[axis] for axis in whole_axes), "a partial slice without an index")
    if len(index_shape) == 1:  # JAX writes `x[:, 1:]` like this if a size is symbolic.
        return equation.add_reshape(_add_window(equation, x, indices, sizes, indexed_axes), equation.shape)
    equation.require_support(all(sizes[axis] == 1 for axis in indexed_axes), "several windows")
    index_axes = [*numbers.start_indices_batching_dims]
    index_axes += [axis for axis in range(len(index_shape)) if axis not in index_axes]
    indices = equation.add_node("Max", equation.add_cast(equation.add_transpose(indices, index_axes), np.int64), 0)
    indices = equation.add_node("Min", indices, equation.add_sizes([shape[axis] - 1 for axis in indexed_axes]))
    x = equation.add_transpose(x, [*batch_axes, *indexed_axes, *whole_axes])
    x = equation.add_node("GatherND", x, indices, batch_dims=len(batch_axes))
    # The result's axes are those of the indices, and then the whole ones. JAX interleaves the two groups.
    slice_axes = [axis for axis in range(len(shape)) if axis not in (*batch_axes, *numbers.collapsed_slice_dims)]
    index_positions = [axis for axis in range(len(equation.shape)) if axis not in numbers.offset_dims]
    positions = [index_positions[axis] for axis in index_axes[:-1]]
    positions += [numbers.offset_dims[slice_axes.index(axis)] for axis in whole_axes]
    return equation.add_reshape(equation.add_transpose(x, np.argsort(positions).tolist()), equation.shape)


def _translate_scatter(equation: Equation, x: str, indices: str, updates: str) -> str:
    """Supports one window, such as `x.at[:, :2, 2].set(0)`. The update and a mask are padded to the shape of `x`."""
    numbers, (shape, index_shape, update_shape) = equation.parameters["dimension_numbers"], equation.input_shapes
    equation.require_support(len(index_shape) == 1, "several windows")
    sizes, axes = list(update_shape), list(numbers.scatter_dims_to_operand_dims)
    for axis in numbers.inserted_window_dims:
        sizes.insert(axis, 1)
    before = equation.add_cast(indices, np.int64)
    after = equation.add_node("Sub", equation.add_sizes([shape[axis] - sizes[axis] for axis in axes]), before)
    padding = equation.add_node("Concat", before, after, axis=0)
    ones = equation.add_node("Expand", equation.add_scalar(1), equation.add_sizes(sizes))
    mask, updates = (
        equation.add_node("Pad", window, padding, equation.add_scalar(0), axes)
        for window in (ones, equation.add_reshape(updates, sizes))
    )
    return equation.add_node("Where", equation.add_cast(mask, bool), updates, x)


def _translate_dot(equation: Equation, left: str, right: str) -> str:
    """Arrange the operands as `(*batch, rows, inner)` and `(*batch, inner, columns)`."""
    inner_axes, batch_axes = equation.parameters["dimension_numbers"]
    matrices = []
    for side, (x, shape) in enumerate(zip((left, right), equation.input_shapes, strict=True)):
        batch, inner = batch_axes[side], inner_axes[side]
        free = [axis for axis in range(len(shape)) if axis not in (*batch, *inner)]
        first, second = (inner, free) if side else (free, inner)
        x = equation.add_transpose(equation.add_cast(x, equation.dtype), [*batch, *first, *second])
        sizes = [prod(shape[axis] for axis in axes) for axes in (first, second)]
        matrices.append((x, [*(shape[axis] for axis in batch), *sizes]))
    # Without a reshape between them, ONNX Runtime 1.22 fuses a transpose and a product into a float32-only kernel.
    is_dense_layer = len(inner_axes[0]) == 1 and not batch_axes[0] and len(equation.input_shapes[1]) == 2
    if is_dense_layer and equation.dtype == np.float32:
        return equation.add_node("MatMul", *(x for x, _ in matrices))  # The left operand's leading axes broadcast.
    product = equation.add_node("MatMul", *(equation.add_reshape(*matrix) for matrix in matrices))
    return equation.add_reshape(product, equation.shape)


def _flatten_padding(padding: Sequence[tuple[int, int]]) -> list[int]:
    return [int(size) for sizes in zip(*padding, strict=True) for size in sizes]


def _translate_convolution(equation: Equation, x: str, kernel: str) -> str:
    """ONNX needs channels first. The optimizer cancels the transposes between consecutive layers."""
    parameters = equation.parameters
    equation.require_support(set(parameters["lhs_dilation"]) == {1}, "input dilation (a transposed convolution)")
    input_axes, kernel_axes, output_axes = parameters["dimension_numbers"]
    y = equation.add_node(
        "Conv",
        equation.add_transpose(x, input_axes),
        equation.add_transpose(kernel, kernel_axes),
        kernel_shape=[equation.input_shapes[1][axis] for axis in kernel_axes[2:]],
        strides=parameters["window_strides"],
        pads=_flatten_padding(parameters["padding"]),
        dilations=parameters["rhs_dilation"],
        group=parameters["feature_group_count"],
    )
    return equation.add_transpose(y, np.argsort(output_axes).tolist())


def _translate_pooling(equation: Equation, x: str) -> str:
    parameters = equation.parameters
    window, strides, padding = (parameters[key] for key in ("window_dimensions", "window_strides", "padding"))
    equation.require_support({*parameters["base_dilation"], *parameters["window_dilation"]} == {1}, "dilation")
    equation.require_support(
        window[0] == window[-1] == strides[0] == strides[-1] == 1, "a window across rows or channels"
    )
    axes = [0, len(window) - 1, *range(1, len(window) - 1)]
    x = equation.add_transpose(x, axes)
    attributes = {"kernel_shape": window[1:-1], "strides": strides[1:-1], "pads": _flatten_padding(padding[1:-1])}
    if equation.source.primitive.name == "reduce_window_max":
        y = equation.add_node("MaxPool", x, **attributes)
    else:
        mean = equation.add_node("AveragePool", x, count_include_pad=1, **attributes)
        y = equation.add_node("Mul", mean, equation.add_scalar(prod(window)))
    return equation.add_transpose(y, np.argsort(axes).tolist())


def _translate_top_k(equation: Equation, x: str) -> list[str]:
    parameters = equation.parameters
    values, indices = equation.graph.add_multi_output_node("TopK", 2, x, [parameters["k"]], axis=parameters["axis"])
    return [values, equation.add_cast(indices, np.int32)]


def _translate_round(equation: Equation, x: str) -> str:
    equation.require_support(
        equation.parameters["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN, "ties away from 0"
    )
    return equation.add_node("Round", x)


_DIRECT_OPERATORS = {
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "pow", "neg", "abs", "sign", "ceil", "floor")},
    **{name: name.capitalize() for name in ("sqrt", "exp", "log", "sin", "cos", "tanh", "erf", "and", "or", "not")},
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
    "logistic": "Sigmoid",
    "copy": "Identity",
    "device_put": "Identity",
    "stop_gradient": "Identity",
}
_REDUCTIONS = {"reduce_max": "ReduceMax", "reduce_min": "ReduceMin", "reduce_sum": "ReduceSum"}

RULES: dict[str, Callable[..., str | list[str]]] = {
    **{name: partial(_translate_directly, operator) for name, operator in _DIRECT_OPERATORS.items()},
    **{name: partial(_translate_reduction, operator) for name, operator in _REDUCTIONS.items()},
    "max": partial(_translate_bound, "Max"),
    "min": partial(_translate_bound, "Min"),
    "clamp": lambda eq, low, x, high: eq.add_node("Min", eq.add_node("Max", x, low), high),
    "ne": lambda eq, x, y: eq.add_node("Not", eq.add_node("Equal", x, y)),
    "rem": lambda eq, x, y: eq.add_node("Mod", x, y, fmod=1),
    "square": lambda eq, x: eq.add_node("Mul", x, x),
    "integer_pow": lambda eq, x: eq.add_node("Pow", x, eq.add_scalar(eq.parameters["y"])),
    "rsqrt": lambda eq, x: eq.add_node("Reciprocal", eq.add_node("Sqrt", x)),
    "erfc": lambda eq, x: eq.add_node("Sub", eq.add_scalar(1), eq.add_node("Erf", x)),
    "expm1": lambda eq, x: eq.add_node("Sub", eq.add_node("Exp", x), eq.add_scalar(1)),
    "log1p": lambda eq, x: eq.add_node("Log", eq.add_node("Add", x, eq.add_scalar(1))),
    "convert_element_type": lambda eq, x: eq.add_cast(x, eq.dtype),
    "dim_as_value": lambda eq: eq.add_cast(eq.add_node("Squeeze", eq.add_sizes([eq.parameters["dim"]])), eq.dtype),
    "cumsum": lambda eq, x: eq.add_node("CumSum", x, eq.parameters["axis"], reverse=int(eq.parameters["reverse"])),
    "concatenate": lambda eq, *operands: eq.add_node("Concat", *operands, axis=eq.parameters["dimension"]),
    "squeeze": lambda eq, x: eq.add_node("Squeeze", x, eq.parameters["dimensions"]),
    "tile": lambda eq, x: eq.add_node("Tile", x, eq.add_sizes(eq.parameters["reps"])),
    "transpose": lambda eq, x: eq.add_transpose(x, eq.parameters["permutation"]),
    "broadcast_in_dim": _translate_broadcast,
    "conv_general_dilated": _translate_convolution,
    "dot_general": _translate_dot,
    "dynamic_slice": _translate_dynamic_slice,
    "gather": _translate_gather,
    "iota": _translate_iota,
    "pad": _translate_pad,
    "reduce_window_max": _translate_pooling,
    "reduce_window_sum": _translate_pooling,
    "reshape": _translate_reshape,
    "rev": _translate_reverse,
    "round": _translate_round,
    "scatter": _translate_scatter,
    "select_n": _translate_select,
    "slice": _translate_slice,
    "split": _translate_split,
    "stack": _translate_stack,
    "unstack": _translate_unstack,
    "top_k": _translate_top_k,
    _operator_primitive.name: lambda eq, *operands: eq.add_node(
        eq.parameters["operator"], *operands, **dict(eq.parameters["attributes"])
    ),
}
