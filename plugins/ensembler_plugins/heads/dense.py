"""Heads whose fitted form is a stack of dense layers. They differ only in the solver."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field

from ensembler import Head, Labels, Pool
from ensembler.extend import Array, HeadParameters, Task, as_predictions, get_output_activation

if TYPE_CHECKING:
    from ensembler import Probe
    from ensembler_plugins.heads.adam_solver import AdamHyperparameters
    from ensembler_plugins.heads.linear_fit import LinearHyperparameters


def _unpack_layers(parameters: HeadParameters) -> list[tuple[Array, Array]]:
    return [(parameters[f"kernel{index}"], parameters[f"bias{index}"]) for index in range(len(parameters) // 2)]


class DenseHead(Head):
    """The parameters are `kernel0`, `bias0`, `kernel1`, ..., with a ReLU between the layers."""

    @abstractmethod
    def refit(self, probe: "Probe", members: Sequence[str]) -> HeadParameters: ...

    def fit(self, x: Array, labels: Labels, w: Array, seed: int) -> HeadParameters:
        from ensembler import Probe
        from ensembler.extend import DeviceEmbeddings

        probe = Probe(DeviceEmbeddings(Pool(("x",), (np.asarray(x, np.float32),))), labels, self, w, seed)
        parameters, (mean, scale) = self.refit(probe, ["x"]), probe.get_mean_and_scale("x")
        kernel = parameters["kernel0"] * scale[:, None]
        return parameters | {"kernel0": kernel, "bias0": parameters["bias0"] - mean @ kernel}

    def predict(self, parameters: HeadParameters, x: Array, task: Task) -> Array:
        x = x.astype(np.float64)  # In float32, the rounding of a row's product depends on the batch size.
        for index, (kernel, bias) in enumerate(_unpack_layers(parameters)):
            x = (np.maximum(x, 0) if index else x) @ kernel + bias
        return as_predictions(x, task)

    def as_keras(self, parameters: HeadParameters, x: Any, task: Task) -> Any:
        from ensembler.extend import apply_dense_layer

        *hidden_layers, output_layer = _unpack_layers(parameters)
        for layer in hidden_layers:
            x = apply_dense_layer(x, *layer, "relu")
        return apply_dense_layer(x, *output_layer, get_output_activation(task))


class Linear(DenseHead):
    """The default linear probe: logistic or ridge regression, with the L2 penalty chosen by cross-validation."""

    name = "linear"
    supports_streaming = True
    is_thread_safe = True
    tolerance = 0.05  # `extend` tunes one logit scale for all folds, whereas `fit` tunes one per call.
    uses_squared_loss: ClassVar[bool] = False

    strength: float | None = Field(None, gt=0)
    """The L2 penalty on the mean loss, for rows scaled to unit length. By default, chosen by cross-validation."""
    iterations: int = Field(16, ge=1, le=10_000)
    """The limit on conjugate-gradient iterations in an inner fold. The final fit may use twice as many."""

    def _get_hyperparameters(self) -> "LinearHyperparameters":
        from ensembler_plugins.heads.linear_fit import LinearHyperparameters

        return LinearHyperparameters(self.strength, self.iterations, self.uses_squared_loss)

    def tune_hyperparameters(self, probe: "Probe") -> Head:
        """Fix one penalty for all trials. If ridge selects instead, each of the few fits tunes its own."""
        from ensembler_plugins.heads.linear_fit import cross_validate_linear

        if self.strength or probe.projections:
            return self
        names = probe.embeddings.pool.names
        validation = cross_validate_linear(self._get_hyperparameters(), probe, sorted({names[0], names[-1]}))
        return self.model_copy(update={"strength": validation.strength})

    def extend(self, probe: "Probe", members: Sequence[str], candidates: Sequence[str]) -> list[Array]:
        from ensembler_plugins.heads.linear_fit import cross_validate_linear

        config, task = self._get_hyperparameters(), probe.labels.task
        return [
            as_predictions(cross_validate_linear(config, probe, [*members, name]).oof_outputs, task)
            for name in candidates
        ]

    def refit(self, probe: "Probe", members: Sequence[str]) -> HeadParameters:
        from ensembler_plugins.heads.linear_fit import fit_linear

        return dict(zip(("kernel0", "bias0"), fit_linear(self._get_hyperparameters(), probe, members), strict=True))


class Ridge(Linear):
    """Ridge regression (on one-hot labels for classification), with the L2 penalty chosen by cross-validation."""

    name = "ridge"
    uses_squared_loss = True


class Paper(DenseHead):
    """The linear probe of Markeev's paper: batch normalization and one dense layer, trained with Adam."""

    name = "paper"
    tolerance = 0.04  # `extend` and `fit` shuffle the rows differently.

    epochs: int = Field(10, ge=1)
    batch_size: int = Field(32, ge=2)
    learning_rate: float = Field(1e-3, gt=0)

    @property
    def hidden_widths(self) -> tuple[int, ...]:
        return ()

    def _get_hyperparameters(self) -> "AdamHyperparameters":
        from ensembler_plugins.heads.adam_solver import AdamHyperparameters

        return AdamHyperparameters(self.hidden_widths, self.epochs, self.batch_size, self.learning_rate)

    def extend(self, probe: "Probe", members: Sequence[str], candidates: Sequence[str]) -> list[Array]:
        from ensembler_plugins.heads.adam_solver import predict_with_adam

        return predict_with_adam(self._get_hyperparameters(), self.predict, probe, members, candidates)

    def refit(self, probe: "Probe", members: Sequence[str]) -> HeadParameters:
        from ensembler_plugins.heads.adam_solver import refit_with_adam

        return refit_with_adam(self._get_hyperparameters(), probe, members)


class Mlp(Paper):
    """A multilayer perceptron: the `paper` head with one hidden ReLU layer."""

    name = "mlp"

    hidden: int = Field(64, ge=1, le=65_536)
    """The number of hidden units."""

    @property
    def hidden_widths(self) -> tuple[int, ...]:
        return (self.hidden,)
