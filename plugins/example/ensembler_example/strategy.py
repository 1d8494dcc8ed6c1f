import numpy as np

import ensembler


class LeastSquares(ensembler.Strategy):
    """Breiman's stacked regression: non-negative weights that sum to 1 and minimize the squared error."""

    name = "least_squares"

    def search(self, problem: "ensembler.Problem") -> ensembler.Ensemble:
        from scipy.optimize import nnls  # Imported lazily, so that `ensembler ls` starts quickly.

        rows, names = problem.w > 0, problem.pool.names
        y, row_scales = problem.labels.y[rows], np.sqrt(problem.w[rows] / problem.w.sum())
        y_true = np.eye(len(problem.labels.classes))[y] if problem.labels.task == "multiclass" else y
        errors = np.array([((problem.values(name)[rows] - y_true).T * row_scales).ravel() for name in names])
        # The minimizer of |errors' x|**2 + (sum(x) - 1)**2 over x >= 0 is proportional to the optimal weights.
        system = np.vstack([errors.T / (np.linalg.norm(errors, axis=1).min() or 1), np.ones(len(names))])
        x = nnls(system, np.r_[np.zeros(errors.shape[1]), 1])[0]
        weights = tuple((names[index], float(x[index] / x.sum())) for index in np.flatnonzero(x))
        return ensembler.Ensemble(weights, "the least-squares solver converged")
