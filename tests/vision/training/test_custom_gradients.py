import jax
import numpy as np
from hypothesis import given, settings, strategies as st

from ensembler.vision.networks.keras_backend import use_full_precision
from ensembler.vision.training.custom_gradients import _apply_depthwise


@settings(max_examples=8)
@given(st.integers(5, 9), st.integers(2, 5), st.integers(1, 3), st.sampled_from(["SAME", "VALID"]))
def test_depthwise_gradients_match_xla(side, window, stride, padding):
    rng, strides = np.random.default_rng(0), (stride, 3 - stride // 2)
    x, kernel = rng.normal(size=(2, side, 7, 3)).astype("f"), rng.normal(size=(window, 3, 1, 3)).astype("f")

    def apply_xla_conv(x, kernel, *options):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, *options, dimension_numbers=layout, feature_group_count=3)

    def compute_gradients(convolve):
        return jax.jit(jax.grad(lambda *a: jax.numpy.sin(convolve(*a, strides, padding)).sum(), (0, 1)))(x, kernel)

    with use_full_precision():
        for actual, expected in zip(
            compute_gradients(_apply_depthwise), compute_gradients(apply_xla_conv), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-4)
