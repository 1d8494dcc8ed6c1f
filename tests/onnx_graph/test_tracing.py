import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from ensembler.errors import InputError

pytest.importorskip("onnx")

from ensembler.onnx_graph.builder import TensorSpec, create_session
from ensembler.onnx_graph.tracing import convert_function

SPEC = TensorSpec("input", ("batch", 6, 5, 4))
KERNEL = np.random.default_rng(1).normal(size=(3, 2, 2, 6)).astype(np.float32)
PADDING = ((0, 0), (1, 0), (0, 1), (0, 0))
FUNCTIONS = {
    "grouped_convolution": lambda x: lax.conv_general_dilated(
        x, KERNEL, (2, 1), "SAME", None, (1, 2), ("NHWC", "HWIO", "NHWC"), 2
    ),
    "max_pooling": lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 2, 1), (1, 2, 2, 1), PADDING),
    "zero_padded_max_pooling": lambda x: lax.reduce_window(
        jnp.pad(x, PADDING), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"
    ),
    "sum_pooling": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 3, 2, 1), (1, 1, 2, 1), "SAME"),
    "batched_product": lambda x: jnp.einsum("bihd,bjhd->bhij", x, x),
    "product_over_two_axes": lambda x: jnp.einsum("bhwc,hcn->bnw", x, KERNEL.reshape(6, 4, 3)),
    "slices": lambda x: jnp.concatenate([x[:, 1:3, -1], x[:, ::-3, 0], x[:, 1::3, 2]], axis=1),
    "advanced_indexing": lambda x: x[:, np.array([[0, 5], [2, 2]]), :, np.array([1, -1])],
    "take_along_axis": lambda x: jnp.take_along_axis(x, lax.top_k(x, 2)[1], axis=3, mode="clip"),
    "update": lambda x: x.at[:, 2, 1:3, 1].set(x[:, 0, :2, 0]),
    "reflection": lambda x: jnp.pad(x, PADDING, "symmetric"),
    "stack_and_tile": lambda x: jnp.tile(jnp.stack(jnp.split(x, 2, axis=1), axis=2), (1, 2, 1, 1, 1)),
    "batch_size": lambda x: x.mean(axis=0) + jnp.arange(x.shape[0])[:, None, None, None],
    "activations": lambda x: jax.nn.relu6(4 * x) + jax.nn.gelu(x, False) + jax.nn.elu(x) + jax.nn.softmax(x) ** 3,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_convert_function_matches_jax_at_any_batch_size(name):
    session = create_session(convert_function(FUNCTIONS[name], [SPEC], name))
    x = np.random.default_rng(0).standard_normal((3, 6, 5, 4), np.float32)
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        expected = np.asarray(jax.jit(FUNCTIONS[name])(x))
    np.testing.assert_allclose(session.run(None, {"input": x})[0], expected, atol=1e-5, strict=True)


def test_convert_function_names_unsupported_primitive():
    with pytest.raises(InputError, match="The layer uses the JAX primitive 'sort'"):
        convert_function(jnp.sort, [SPEC], "The layer")
