from typing import Any

import ensembler


class PoissonDeviance(ensembler.Metric):
    """The mean Poisson deviance, for counts and rates."""

    name = "poisson_deviance"
    tasks = frozenset({"regression"})
    higher_is_better = False
    has_units = True
    smooth = True

    def score(self, y: Any, p: Any, w: Any) -> Any:
        xp = p.__array_namespace__()  # NumPy for exact scores, and jax.numpy in a compiled sweep
        p = xp.maximum(p, 1e-9)
        return xp.average(2 * (y * xp.log(xp.maximum(y, 1e-9) / p) - y + p), weights=w)

    def undefined(self, labels: ensembler.Labels, w: Any) -> str | None:
        return "some labels are negative" if (labels.y[w > 0] < 0).any() else None
