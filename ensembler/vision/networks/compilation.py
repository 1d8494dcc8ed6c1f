"""Compiles networks and views for a fixed batch shape. The compiled functions are thread-safe."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import gcd, prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from ensembler.cache.resumable_array import format_byte_size
from ensembler.data.pool import Array
from ensembler.errors import PluginError
from ensembler.runtime import device
from ensembler.runtime.compilation import get_cpu_compiler_options
from ensembler.vision.base import Tensor, View
from ensembler.vision.candidates import ImageCandidate
from ensembler.vision.networks import cpu_kernels, executable_cache
from ensembler.vision.networks.batch_sizes import CPU_BATCH_SIZE, compute_max_batch_size
from ensembler.vision.networks.builder import build_network, select_trained_layers
from ensembler.vision.networks.checkpoints import Checkpoint
from ensembler.vision.networks.graph import LayerGraph, flatten_model
from ensembler.vision.networks.keras_backend import IS_JAX_BACKEND, keras, set_weights, use_full_precision

_MAX_CPU_PIXELS = 120_000
"""The pixels per microbatch, small enough for the activations to fit in the CPU cache."""
_SERIAL_XLA_OPTION = "xla_disable_hlo_passes", "cpu-parallel-task-assigner"
"""Disables parallelism within operations: each core already has its own batch, and serial loops compile faster."""


def _is_cpu() -> bool:
    return IS_JAX_BACKEND and device.is_cpu_device()


def compile_with_memory_check(traced: Any, description: str, *options: tuple[str, Any]) -> Any:
    """On a CPU, raise `MemoryError` if the executable needs more memory than is available."""
    if not _is_cpu():
        return traced.compile()
    executable = traced.compile(get_cpu_compiler_options(*options))
    if (required_bytes := executable.memory_analysis().temp_size_in_bytes) > (
        free_bytes := psutil.virtual_memory().available
    ):
        raise MemoryError(
            f"{description} needs {format_byte_size(required_bytes)}, and {format_byte_size(free_bytes)} is free"
        )
    return executable


def _compute_flat_outputs(call: Callable[..., list[Tensor]], weights: Any, images: Tensor) -> Tensor:
    return jnp.concatenate([output.reshape(len(images), -1).astype(np.float32) for output in call(weights, images)], 1)


def _map_microbatches(call: Callable[..., Tensor], weights: Any, images: Tensor) -> Tensor:
    """Loop inside the compiled program, so that one scratch allocation serves the whole batch."""
    batch_size, height, width, _ = images.shape
    max_size = compute_max_batch_size(height * width, _MAX_CPU_PIXELS, CPU_BATCH_SIZE)
    microbatches = images.reshape(-1, gcd(max_size, batch_size), height, width, 3)
    return jax.lax.map(partial(call, weights), microbatches).reshape(batch_size, -1)


class CompiledNetwork:
    """A candidate's network, from float32 images to flat outputs. Weights are arguments, so all folds share it."""

    def __init__(self, candidate: ImageCandidate) -> None:
        self.candidate = candidate
        backbone = candidate.backbone
        self.model = build_network(backbone, *candidate.size, candidate.output, backbone.mixed_precision)
        self._executables: dict[int, Any] = {}
        self._model_lock = threading.Lock()
        self._model_checkpoint: Checkpoint | None = None

    @cached_property
    def _graph(self) -> LayerGraph:
        graph, train = flatten_model(self.model), self.candidate.backbone.train
        return (
            graph.split_at_layers(select_trained_layers(graph, train))[0] if train and self.candidate.epoch else graph
        )

    @cached_property
    def output_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the tensors that are flattened and concatenated into each output row."""
        if not self.candidate.epoch:
            return [self.model.output_shape[1:]]
        with use_full_precision():
            weights, call = cpu_kernels.lower_graph(self._graph, for_cpu=False)
            return [output.shape[1:] for output in jax.eval_shape(call, weights, self._make_input_spec(1))]

    @property
    def output_width(self) -> int:
        return sum(map(prod, self.output_shapes))

    def _make_input_spec(self, batch_size: int) -> Any:
        return jax.ShapeDtypeStruct((batch_size, *self.candidate.size, 3), np.float32)

    def make_predict_function(
        self, batch_size: int, checkpoint: Checkpoint | None = None
    ) -> Callable[[Tensor], Tensor]:
        if not IS_JAX_BACKEND:
            return self._make_keras_function(checkpoint)
        values = checkpoint.load_trained_weights(self.model.weights, self.candidate.name) if checkpoint else []
        with use_full_precision():
            with keras.StatelessScope([(variable, jax.device_put(value)) for variable, value in values]):
                lowered = cpu_kernels.lower_graph(self._graph, for_cpu=_is_cpu())
            weights = jax.device_put(lowered.weights, device.get_current_device())
            if batch_size not in self._executables:
                self._executables[batch_size] = self._compile_call(lowered.call, weights, batch_size)
        return partial(self._executables[batch_size], weights)

    def _compile_call(self, call: Callable[..., list[Tensor]], weights: Any, batch_size: int) -> Any:
        """A program for one image keeps its parallel loops, since a single request has every core to itself."""
        function, images = partial(_compute_flat_outputs, call), self._make_input_spec(batch_size)
        is_looped = _is_cpu() and batch_size > 1
        options = [_SERIAL_XLA_OPTION] if is_looped else []
        return executable_cache.load_or_compile(
            executable_cache.compute_network_key(self.candidate),
            images.shape,
            partial(_map_microbatches, function) if is_looped else function,
            lambda jitted: compile_with_memory_check(jitted.lower(weights, images), self.candidate.name, *options),
        )

    def _make_keras_function(self, checkpoint: Checkpoint | None) -> Callable[[Tensor], Tensor]:
        """The fallback for Keras backends other than JAX. All folds share the model, so each call sets its weights."""

        def predict_batch(images: Tensor) -> Tensor:
            with self._model_lock:
                if checkpoint and checkpoint != self._model_checkpoint:
                    set_weights(self.model, checkpoint.load_all_weights(self.model.weights, self.candidate.name))
                    self._model_checkpoint = checkpoint
                return self.model.predict_on_batch(images)

        return predict_batch


def apply_views(views: Sequence[View], images: Tensor) -> Tensor:
    images = keras.ops.cast(images, "float32")
    for view in views:
        input_shape = tuple(images.shape)
        images = view.apply(images if view.portable else np.array(keras.ops.convert_to_numpy(images)))
        if (output_shape := tuple(getattr(images, "shape", ()))) != input_shape:
            raise PluginError(
                f"The view {view.name!r} must preserve the images' shape {input_shape}, but returned {output_shape}."
            )
        images = keras.ops.cast(images, "float32")
    return images


def compile_views(views: Sequence[View], shape: tuple[int, ...]) -> Callable[[Array], Tensor]:
    """Return a function from uint8 images to float32 inputs, compiled separately so that views share a network."""
    if not views and (_is_cpu() or not IS_JAX_BACKEND):  # An accelerator casts faster, and receives fewer bytes.
        return lambda images: images.astype(np.float32)
    transform = partial(apply_views, views)
    if not (IS_JAX_BACKEND and all(view.portable for view in views)):
        return use_full_precision()(transform)
    key, images = executable_cache.compute_view_key(views), jax.ShapeDtypeStruct(shape, np.uint8)
    with use_full_precision():
        return executable_cache.load_or_compile(key, shape, transform, lambda jitted: jitted.lower(images).compile())
