"""One training step as a pure function of Keras layers and an optimizer, compiled once for all folds.

Weights are passed in and returned, so the model, which may belong to the caller, is never modified.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ensembler.data.pool import CONTINUOUS_TASKS, Array
from ensembler.data.targets import TrainingTargets, compute_losses
from ensembler.runtime import device
from ensembler.vision.base import Tensor
from ensembler.vision.networks.builder import HEAD_LAYER_COUNT, build_network, select_trained_layers
from ensembler.vision.networks.compilation import compile_with_memory_check
from ensembler.vision.networks.graph import LayerCall, deduplicate_by_identity, flatten_model
from ensembler.vision.networks.keras_backend import keras
from ensembler.vision.training import custom_gradients
from ensembler.vision.training.job import TrainingJob
from ensembler.vision.training.options import Train

_HEAD_LEARNING_RATE = 3e-3
_BACKBONE_LEARNING_RATES = {True: 1e-3, False: 4e-5}
"""Keyed by whether the backbone has batch normalization, which tolerates higher learning rates."""
_SGD_RATE_FACTOR = 20
_SGD_MOMENTUM = 0.9
_ADAMW_WEIGHT_DECAY = 0.01
_HEAD_VARIABLE_COUNT = 3
_MIN_CLASS_PRIOR = 1e-4
_MIN_BFLOAT16_CAPABILITY = 8
"""The lowest CUDA compute capability with native bfloat16."""


class TrainState(NamedTuple):
    weights: list[Any]
    statistics: list[Any]
    """The moving means and variances of batch normalization."""
    optimizer: list[Any]

    def copy_arrays(self) -> "TrainState":
        """Return a copy on the device. A step overwrites the arrays that it is given."""
        return jax.device_put(self, device.get_current_device(), may_alias=False)


def _uses_mixed_precision(train: Train) -> bool:
    capability = (
        float(getattr(device.get_current_device(), "compute_capability", 0) or 0) if not device.is_cpu_device() else 0
    )
    return capability >= _MIN_BFLOAT16_CAPABILITY if train.mixed_precision is None else train.mixed_precision


def _build_optimizer(train: Train, variables: Sequence[Any]) -> Any:
    """The learning rate is 1. Updates are scaled afterward, so the schedule needs no recompilation."""
    optimizers = keras.optimizers
    optimizer_types = {"adamw": optimizers.AdamW, "adam": optimizers.Adam, "rmsprop": optimizers.RMSprop}
    optimizer_type = optimizer_types.get(train.optimizer, partial(optimizers.SGD, momentum=_SGD_MOMENTUM))
    default_decay = _ADAMW_WEIGHT_DECAY if train.optimizer == "adamw" else None
    weight_decay = default_decay if train.weight_decay is None else train.weight_decay
    optimizer = optimizer_type(learning_rate=1.0, weight_decay=weight_decay)
    optimizer.exclude_from_weight_decay([variable for variable in variables if variable.ndim < 2])
    optimizer.build(variables)
    return optimizer


class TrainStep:
    """Its input rows are the frozen layers' activations, flattened from `input_shapes` and concatenated."""

    def __init__(self, job: TrainingJob, input_shapes: Sequence[tuple[int, ...]]) -> None:
        train, self.task, self.input_shapes = job.train, job.task, input_shapes
        self.is_mixed_precision, self.is_cpu = _uses_mixed_precision(train), device.is_cpu_device()
        self.model = build_network(job.views[0].backbone, *job.size, job.output, self.is_mixed_precision)
        graph = flatten_model(self.model)
        self.layers, self.total_layer_count = select_trained_layers(graph, train), len(graph.trainable_layers)
        self.graph = graph.split_at_layers(self.layers)[1]
        self.weights = deduplicate_by_identity(weight for layer in self.layers for weight in layer.trainable_weights)
        sublayers = deduplicate_by_identity(sublayer for layer in self.layers for sublayer in layer._flatten_layers())
        self.batch_norms = [
            layer for layer in sublayers if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        ]
        self.statistics = [
            statistic for norm in self.batch_norms for statistic in (norm.moving_mean, norm.moving_variance)
        ]
        operations = [call.operation for call in self.graph.calls]
        updated_ids = set(map(id, [*self.weights, *self.statistics]))
        other_variables = deduplicate_by_identity(
            variable
            for operation in operations
            for variable in getattr(operation, "variables", ())
            if id(variable) not in updated_ids
        )
        weight_ids = set(map(id, self.model.weights))
        self.frozen_variables = [variable for variable in other_variables if id(variable) in weight_ids]
        self.seed_variables = [variable for variable in other_variables if id(variable) not in weight_ids]
        self.optimizer = _build_optimizer(train, self.weights)

        backbone_layers = graph.trainable_layers[:-HEAD_LAYER_COUNT]
        has_batch_norm = any(isinstance(layer, keras.layers.BatchNormalization) for layer in backbone_layers)
        rates = np.full(len(self.weights), _BACKBONE_LEARNING_RATES[has_batch_norm])
        rates[-_HEAD_VARIABLE_COUNT:] = _HEAD_LEARNING_RATE
        rates *= _SGD_RATE_FACTOR if train.optimizer == "sgd" else 1
        self.learning_rates = np.full_like(rates, train.learning_rate) if train.learning_rate else rates

        self.batch_size = job.batch_size
        self.dummy_batch = (
            np.zeros((self.batch_size, sum(map(prod, input_shapes))), np.float32),
            np.zeros((self.batch_size, job.output.width), np.float32),
            np.ones(self.batch_size, np.float32),
        )
        self._frozen_values = jax.device_put(
            [variable.value for variable in self.frozen_variables], device.get_current_device()
        )
        with jax.numpy_rank_promotion("allow"):
            arguments = (
                self.create_initial_state(),
                self._frozen_values,
                *self.dummy_batch,
                *self._make_step_arguments(1, 0, np.random.default_rng(0)),
            )
            traced = jax.jit(self._update_state, donate_argnums=0).lower(*arguments)
        self._executable = compile_with_memory_check(traced, f"a batch of {self.batch_size} for {job.name}")

    def create_initial_state(
        self, targets: TrainingTargets | None = None, sample_weight: Array | None = None
    ) -> TrainState:
        """Return the backbone's initial weights, with a head whose bias predicts the mean of `targets`."""
        groups = (self.weights, self.statistics, self.optimizer.variables)
        state = TrainState(*([variable.value for variable in group] for group in groups))
        if targets and self.task not in CONTINUOUS_TASKS:
            mean = np.average(targets.values, axis=0, weights=sample_weight)
            mean = np.clip(mean, _MIN_CLASS_PRIOR, 1 - _MIN_CLASS_PRIOR)
            state.weights[-1] = np.log(mean if self.task == "multiclass" else mean / (1 - mean)).astype(np.float32)
        return state.copy_arrays()

    def export_weights(self, state: TrainState, targets: TrainingTargets) -> dict[str, Array]:
        """Return the arrays for a checkpoint, with the head rescaled to the targets' original units."""
        *other_weights, kernel, bias = map(np.asarray, state.weights)
        head = [(kernel * targets.std).astype("f"), (bias * targets.std + targets.mean).astype("f")]
        indices = {id(variable): index for index, variable in enumerate(self.model.weights)}
        pairs = zip([*self.weights, *self.statistics], [*other_weights, *head, *state.statistics], strict=True)
        return {str(indices[id(variable)]): np.asarray(value) for variable, value in pairs}

    def __call__(
        self, state: TrainState, batch: Sequence[Tensor], rate_factor: float, momentum: float, rng: np.random.Generator
    ) -> tuple[TrainState, Tensor]:
        """Return the next state and the loss for a `batch` of `(inputs, targets, sample_weight)`."""
        return self._executable(
            state, self._frozen_values, *batch, *self._make_step_arguments(rate_factor, momentum, rng)
        )

    def _make_step_arguments(self, rate_factor: float, momentum: float, rng: np.random.Generator) -> tuple[Any, ...]:
        seeds = [rng.integers(2**31, size=variable.shape).astype(variable.dtype) for variable in self.seed_variables]
        return (self.learning_rates * rate_factor).astype(np.float32), np.float32(momentum), seeds

    def _get_layer_function(self, call: LayerCall) -> Callable[..., Any]:
        operation = call.operation
        is_training = not getattr(operation, "weights", None) or any(operation is layer for layer in self.layers)
        if self.is_cpu and (rewrite := custom_gradients.get_cpu_rewrite(call, is_training)):
            return rewrite
        if not getattr(operation, "_call_has_training_arg", False):
            return operation
        return lambda *args, **kwargs: operation(*args, **kwargs | {"training": is_training})

    def _update_state(
        self,
        state: TrainState,
        frozen_values: Any,
        x: Tensor,
        y_true: Tensor,
        sample_weight: Tensor,
        rates: Tensor,
        momentum: Tensor,
        seeds: Any,
    ) -> tuple[TrainState, Tensor]:
        parts = jnp.split(x, np.cumsum([prod(shape) for shape in self.input_shapes])[:-1], axis=1)
        inputs = [part.reshape(-1, *shape) for part, shape in zip(parts, self.input_shapes, strict=True)]
        variables = [*self.weights, *self.statistics, *self.frozen_variables, *self.seed_variables]

        def compute_loss(weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            # Starting from zero, a layer's moving average becomes (1 - its momentum) times the batch statistic.
            values = [*weights, *map(jnp.zeros_like, state.statistics), *frozen_values, *seeds]
            with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
                functions = map(self._get_layer_function, self.graph.calls[:-1])
                # The final activation is skipped, because the loss takes logits.
                (logits,) = self.graph.run_calls([*functions, lambda x: x], inputs)
            update_weights = [1 - norm.momentum for norm in self.batch_norms for _ in range(2)]
            batch_statistics = [
                scope.get_current_value(statistic) / weight
                for statistic, weight in zip(self.statistics, update_weights, strict=True)
            ]
            return (sample_weight * compute_losses(logits, y_true, self.task, 1)).mean(), batch_statistics

        (loss, batch_statistics), gradients = jax.value_and_grad(compute_loss, has_aux=True)(state.weights)
        unit_step_weights, optimizer_state = self.optimizer.stateless_apply(state.optimizer, gradients, state.weights)
        pairs = enumerate(zip(state.weights, unit_step_weights, strict=True))
        weights = [old + rates[index] * (new - old) for index, (old, new) in pairs]
        statistics = [
            momentum * old + (1 - momentum) * new for old, new in zip(state.statistics, batch_statistics, strict=True)
        ]
        return TrainState(weights, statistics, optimizer_state), loss
