"""A kernel head: the linear head on Nystrom features of a radial basis function (RBF) kernel."""

from typing import Any

import numpy as np
from pydantic import Field

from ensembler import Labels, Pool
from ensembler.extend import Array, HeadParameters, Task, as_predictions, get_output_activation
from ensembler_plugins.heads.distance_head import DistanceHead

KERNEL_JITTER = 1e-4
"""Added to the diagonal of the centers' kernel matrix, which duplicate rows make singular."""
SOLVER_ITERATIONS = 16


class Rbf(DistanceHead):
    """Kernel logistic or ridge regression with an RBF kernel. It stores up to `centers` training rows."""

    name = "rbf"

    gamma: float = Field(0.5, gt=0)
    """The kernel is `exp(-gamma * distance**2)`, for rows scaled to unit mean squared length."""
    centers: int = Field(2000, ge=2)
    """The maximum number of kernel centers. With more training rows, they are a random sample."""

    def fit_scaled(self, column_scales: Array, x: Array, labels: Labels, w: Array, seed: int) -> HeadParameters:
        from scipy.linalg import solve_triangular

        from ensembler import Probe
        from ensembler.extend import DeviceEmbeddings
        from ensembler_plugins.heads.linear_fit import LinearHyperparameters, fit_linear

        rows = np.sort(np.random.default_rng(seed).permutation(len(x))[: self.centers])
        factors = self.gamma * column_scales**2
        centers = x[rows] * factors
        parameters = {"factors": factors, "centers": 2 * centers.T, "offsets": -(centers * x[rows]).sum(axis=1)}
        similarities = _compute_similarities(parameters, x)
        # With `L L'` the centers' kernel matrix, the inner products of `similarities @ inv(L')` approximate the kernel.
        factor = np.linalg.cholesky(similarities[rows] + KERNEL_JITTER * np.eye(len(rows))).astype(np.float32)
        features = np.ascontiguousarray(solve_triangular(factor, similarities.T, lower=True).T)
        probe = Probe(DeviceEmbeddings(Pool(("x",), (features,))), labels, self, w, seed)
        mean = np.average(features, axis=0, weights=w).astype(np.float32)
        # One scale for all columns, since standardizing each would change the kernel.
        probe.standardizations["x"] = mean, np.full_like(mean, len(mean) ** 0.5)
        weights, bias = fit_linear(LinearHyperparameters(None, SOLVER_ITERATIONS, False), probe, ["x"])
        weights = weights * len(mean) ** 0.5
        kernel = solve_triangular(factor, weights, trans="T", lower=True)
        return parameters | {"kernel": kernel, "bias": bias - mean @ weights}

    def predict(self, parameters: HeadParameters, x: Array, task: Task) -> Array:
        return as_predictions(_compute_similarities(parameters, x) @ parameters["kernel"] + parameters["bias"], task)

    def as_keras(self, parameters: HeadParameters, x: Any, task: Task) -> Any:
        from ensembler.extend import apply_dense_layer, keras

        squared_lengths = apply_dense_layer(keras.ops.square(x), parameters["factors"][:, None], np.zeros(1))
        exponents = apply_dense_layer(x, parameters["centers"], parameters["offsets"]) - squared_lengths
        activation = get_output_activation(task)
        return apply_dense_layer(keras.ops.exp(exponents), parameters["kernel"], parameters["bias"], activation)


def _compute_similarities(parameters: HeadParameters, x: Array) -> Array:
    """`-|x - center|**2 = 2 x . center - |center|**2 - |x|**2`, with each column weighted by its factor."""
    exponents = x @ parameters["centers"] + parameters["offsets"] - (x**2 @ parameters["factors"])[:, None]
    return np.exp(exponents, out=exponents)
