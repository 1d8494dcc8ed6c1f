"""Converts a JAX function to an ONNX model, by tracing it with symbolic dimensions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import onnx
from jax.extend.core import Literal

from ensembler.errors import InputError
from ensembler.onnx_graph.builder import GraphBuilder, TensorSpec, optimize_model
from ensembler.onnx_graph.primitives import RULES, Equation

_CALL_PRIMITIVES = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint")


def convert_function(function: Callable[..., Any], inputs: Sequence[TensorSpec], description: str) -> onnx.ModelProto:
    """Return an optimized model of `function`, which takes an array for each of `inputs` and returns one array.

    Raises:
        InputError: If `function` uses a JAX primitive that has no translation. The message starts with `description`.
    """
    scope, graph = jax.export.SymbolicScope(), GraphBuilder(inputs)
    arguments = [
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(",".join(map(str, spec.shape)), scope=scope), spec.dtype)
        for spec in inputs
    ]
    with jax.numpy_rank_promotion("allow"):
        program = jax.make_jaxpr(function)(*arguments)
    (output,) = program.out_avals
    shape = tuple(size if isinstance(size, int) else str(size) for size in output.shape)
    try:
        tensors = _translate_program(graph, program, [spec.name for spec in inputs])
    except NotImplementedError as error:
        raise InputError(f"{description} uses the JAX primitive {error}, which has no translation to ONNX.") from None
    return optimize_model(graph.build_model(tensors, [TensorSpec("output", shape, output.dtype)]))


def _translate_program(graph: GraphBuilder, program: Any, inputs: Sequence[str]) -> list[str]:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    tensors = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(graph.add_constant, constants), *inputs], strict=True))

    def get_tensor(atom: Any) -> str:
        dtype = atom.aval.dtype
        return graph.add_constant(atom.val, dtype) if isinstance(atom, Literal) else tensors[atom]

    for source in jaxpr.eqns:
        name, operands = source.primitive.name, [get_tensor(atom) for atom in source.invars]
        if name in _CALL_PRIMITIVES:
            outputs = _translate_program(graph, source.params.get("call_jaxpr") or source.params["jaxpr"], operands)
        elif name == "cond" and len(source.params["branches"]) == 2:
            outputs = _translate_branches(graph, source, *operands)
        elif name in RULES:
            result = RULES[name](Equation(graph, source), *operands)
            outputs = [result] if isinstance(result, str) else result
        else:
            raise NotImplementedError(repr(name))
        tensors.update(zip(source.outvars, outputs, strict=True))
    return [get_tensor(atom) for atom in jaxpr.outvars]


def _translate_branches(graph: GraphBuilder, source: Any, index: str, *operands: str) -> list[str]:
    else_branch, then_branch = (
        graph.build_subgraph(partial(_translate_program, graph, branch, operands))
        for branch in source.params["branches"]
    )
    condition = graph.add_node("Cast", index, to=onnx.TensorProto.BOOL)
    return graph.add_multi_output_node(
        "If", len(source.outvars), condition, else_branch=else_branch, then_branch=then_branch
    )
