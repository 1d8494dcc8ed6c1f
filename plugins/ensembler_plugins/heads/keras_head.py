"""A user's Keras model as a head."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from ensembler import Head, Labels, Location
from ensembler.errors import RecipeError
from ensembler.extend import Array, HeadParameters, Task, TrainingTargets, get_output_activation, to_pool_shape

if TYPE_CHECKING:
    from ensembler import Probe

_LOSS_BY_ACTIVATION = {"linear": "mse", "sigmoid": "binary_crossentropy", "softmax": "categorical_crossentropy"}


class KerasHead(Head):
    """A Keras model's hidden layers plus an output layer for the task. It must accept any input width."""

    name = "keras"

    model: Any = None
    """In Python: a `Sequential`, or a function from the input width to a model."""
    path: Location | None = Field(None, examples=["head.keras"])
    """Alternatively, the `.keras` file of a `Sequential`. Its weights are ignored."""
    epochs: int = Field(10, ge=1)
    batch_size: int = Field(32, ge=1)

    def dump_options(self) -> dict[str, Any]:
        return {key: value for key, value in self if key != "model"}

    def fit(self, x: Array, labels: Labels, w: Array, seed: int) -> HeadParameters:
        from ensembler.extend import keras, run_in_isolated_thread

        targets = TrainingTargets.from_labels(labels, w)

        def train_and_serialize() -> bytes:
            model = self._build_trainer(x.shape[1], len(targets.mean), labels.task, seed)(x, targets.values, w)
            with TemporaryDirectory() as directory:
                keras.Model(model.input, model.output).save(file := Path(directory, "head.keras"))
                return file.read_bytes()

        return {
            "keras": np.frombuffer(run_in_isolated_thread(train_and_serialize), np.uint8),
            "centre": targets.mean,
            "spread": targets.std,
        }

    def extend(self, probe: "Probe", members: Sequence[str], candidates: Sequence[str]) -> list[Array]:
        """Compilation dominates a Keras fit, so candidates of equal width reuse one compiled model."""
        from ensembler.extend import keras, run_in_isolated_thread

        task, get_trainer = probe.labels.task, lru_cache(4)(self._build_trainer)

        def fit_and_predict(x: Array, labels: Labels, sample_weight: Array, x_test: Array) -> Array:
            targets = TrainingTargets.from_labels(labels, sample_weight)
            model = get_trainer(x.shape[1], len(targets.mean), task, probe.seed)(x, targets.values, sample_weight)
            return to_pool_shape(keras.ops.convert_to_numpy(model(x_test)) * targets.std + targets.mean, task)

        return [
            run_in_isolated_thread(partial(probe.predict_out_of_fold, [*members, name], fit_and_predict))
            for name in candidates
        ]

    def _build_trainer(
        self, width: int, output_width: int, task: Task, seed: int
    ) -> Callable[[Array, Array, Array], Any]:
        """Return `train_model(x, targets, sample_weight)`, which starts from the same initial weights on every call."""
        from ensembler.extend import keras

        x, initializer = keras.Input((width,)), keras.initializers.GlorotUniform(seed % 2**31)
        output_layer = keras.layers.Dense(output_width, get_output_activation(task), kernel_initializer=initializer)
        model = keras.Model(x, output_layer(self._apply_hidden_layers(x, output_width, seed)))
        # The overhead of a call exceeds the time of one batch.
        model.compile("adam", _LOSS_BY_ACTIVATION[get_output_activation(task)], steps_per_execution=16)
        model.optimizer.build(model.trainable_variables)
        initial_state = [(variable, variable.numpy()) for variable in (*model.variables, *model.optimizer.variables)]

        def train_model(x: Array, targets: Array, sample_weight: Array) -> Any:
            for variable, value in initial_state:
                variable.assign(value)
            order = np.random.default_rng(seed).permutation(len(x))
            data = {"x": x[order], "y": targets[order], "sample_weight": (sample_weight / sample_weight.mean())[order]}
            model.fit(**data, epochs=self.epochs, batch_size=self.batch_size, shuffle=False, verbose=0)
            return model

        return train_model

    def predict(self, parameters: HeadParameters, x: Array, task: Task) -> Array:
        from ensembler.extend import keras, run_in_isolated_thread

        y_pred = run_in_isolated_thread(
            lambda: keras.ops.convert_to_numpy(_deserialize_model(parameters)(x.astype(np.float32)))
        )
        return to_pool_shape(y_pred * parameters["spread"] + parameters["centre"], task)

    def as_keras(self, parameters: HeadParameters, x: Any, task: Task) -> Any:
        from ensembler.extend import apply_dense_layer, keras

        model = _deserialize_model(parameters)
        return apply_dense_layer(
            keras.Model(model.input, model.output)(x), np.diag(parameters["spread"]), parameters["centre"]
        )

    def _apply_hidden_layers(self, x: Any, output_width: int, seed: int) -> Any:
        """Drop a final layer with `output_width` units, since it is the model's output layer, which is replaced."""
        from ensembler.extend import keras

        model = self.model
        try:
            model = keras.saving.load_model(self.path, compile=False) if self.path else model
        except (ValueError, TypeError, OSError) as error:
            raise RecipeError(f"{self.path} is not a model that Keras can load safely: {error}") from error
        if callable(model) and not isinstance(model, keras.Model):
            return model(x.shape[1])(x)
        if not isinstance(model, keras.Model):
            raise RecipeError("The head 'keras' requires a `path`, or in Python a `model`.")
        layers = [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
        has_output_layer = getattr(layers[-1], "units", None) in (output_width, max(output_width, 2))
        for index, layer in enumerate(layers[:-1] if has_output_layer else layers, 1):
            config = _fill_seeds(layer.get_config(), (seed + index) % 2**31)
            x = type(layer).from_config(config | {"name": None})(x)
        return x


def _fill_seeds(config: Any, seed: int) -> Any:
    """Replace each `seed=None` in a nested layer config."""
    if not isinstance(config, dict):
        return config
    return {key: seed if key == "seed" and value is None else _fill_seeds(value, seed) for key, value in config.items()}


def _deserialize_model(parameters: HeadParameters) -> Any:
    """Keras's safe mode is on, so it rejects layers that contain code."""
    from ensembler.extend import keras

    with TemporaryDirectory() as directory:
        (file := Path(directory, "head.keras")).write_bytes(parameters["keras"].tobytes())
        return keras.saving.load_model(file, compile=False)
