"""Imports Keras without changing the host process's settings. Import Keras only from here, and as late as possible."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from importlib import import_module
from math import prod
from typing import Any, TypeVar

import jax
import numpy as np

from ensembler.data.pool import Array
from ensembler.errors import EnsemblerError
from ensembler.runtime.threads import bind_context
from ensembler.vision.base import Model, Tensor

T = TypeVar("T")

_BACKEND_VARIABLE = "KERAS_BACKEND"


def _import_keras() -> Any:
    """Use the backend that is already loaded, or else `KERAS_BACKEND`, or else JAX."""
    if "keras" in sys.modules:
        return sys.modules["keras"]
    backend = os.environ.get(_BACKEND_VARIABLE)
    os.environ[_BACKEND_VARIABLE] = backend or "jax"
    try:
        return import_module("keras")
    except (ImportError, ValueError) as error:
        raise EnsemblerError(f"Keras cannot start with {_BACKEND_VARIABLE}={backend or 'jax'}: {error}") from error
    finally:
        if not backend:
            del os.environ[_BACKEND_VARIABLE]


keras = _import_keras()
IS_JAX_BACKEND = keras.config.backend() == "jax"


@contextmanager
def use_full_precision() -> Iterator[None]:
    """In this thread, use full float32 instead of a GPU's TF32, and allow the rank promotion that Keras relies on."""
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        yield


def run_in_isolated_thread(function: Callable[[], T]) -> T:
    """Call `function` in a new thread, since Keras's dtype policy and layer name counters are thread-local.

    The host's mixed precision then has no effect, and `conv2d_5` names the same layer in every build.
    """
    if (settings := (keras.config.image_data_format(), keras.config.floatx())) != ("channels_last", "float32"):
        raise EnsemblerError(f"Backbones need Keras set to channels_last and float32, not {' and '.join(settings)}.")
    future: Future[T] = Future()

    def run() -> None:
        try:
            with use_full_precision():
                future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=bind_context(run), daemon=True).start()
    return future.result()


def _to_tensor(array: Array) -> Tensor:
    """Avoids Keras's conversion, which compiles a program for each shape."""
    return jax.device_put(array) if IS_JAX_BACKEND else array


def _make_initial_value(variable: Any, rng: np.random.Generator | None) -> Array:
    shape, initializer = tuple(variable.shape), variable._initializer
    if isinstance(initializer, keras.initializers.Ones | keras.initializers.Constant):
        return np.full(shape, getattr(initializer, "value", 1), variable.dtype)
    if rng is None or len(shape) < 2:
        return np.zeros(shape, variable.dtype)
    is_depthwise = len(shape) == 4 and shape[3] == 1
    return rng.standard_normal(shape, np.float32) * np.float32(prod(shape[: 2 if is_depthwise else -1]) ** -0.5)


def build_without_initializers(build: Callable[[], Model], seed: int | None = None) -> Model:
    """Call `build` without running Keras's initializers, each of which triggers a compilation.

    Weights that `build` loads are kept. Other kernels are zero, or random if `seed` is given.
    """
    with keras.StatelessScope(initialize_variables=False) as scope:
        model = build()
        for index, variable in enumerate(model.weights):
            # One generator per variable, so that its values do not depend on the other variables' shapes.
            rng = None if seed is None else np.random.default_rng([seed, index])
            loaded = scope.get_current_value(variable)
            value = _to_tensor(_make_initial_value(variable, rng)) if loaded is None else loaded
            variable._initializer = lambda shape, dtype, value=value: value
        scope.initialize_variables = True  # Set last, so that a failed build skips the slow initializers.
    _finalize_normalization(model)
    return model


def iter_layers(model: Model) -> Iterator[Any]:
    """Yield the layers of `model`, recursing into nested models."""
    for layer in model.layers:
        yield from iter_layers(layer) if isinstance(layer, keras.Model) else [layer]


def _finalize_normalization(model: Model) -> None:
    """Refresh the copy of its weights that each `Normalization` layer computes with."""
    for layer in iter_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def set_weights(layer: Any, arrays: Sequence[Array]) -> None:
    """Set the weights of a layer or a model without triggering a compilation."""
    layer.set_weights([_to_tensor(np.asarray(array, order="C")) for array in arrays])
    if isinstance(layer, keras.Model):
        _finalize_normalization(layer)
