"""The default sweep for a metric that JAX can compile. JAX is imported only when it scores a trial."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from ensembler.data.pool import Array, Labels
from ensembler.errors import PluginError
from ensembler.runtime.device import is_cpu_device
from ensembler.runtime.threads import map_in_threads
from ensembler.scoring.metric import Metric
from ensembler.scoring.screening import ScreenedSweep, TrialScorer
from ensembler.scoring.sweep import Trials

if TYPE_CHECKING:
    import jax

    from ensembler.scoring.distances import CandidateDistances
    from ensembler.scoring.jax_batches import CandidateBatches

CPU_TRIALS_PER_CALL = 256
GPU_VALUES_PER_CALL, MAX_GPU_TRIALS_PER_CALL = 2**25, 4096


class JitSweep(ScreenedSweep):
    """Scores trials with `metric.estimate`.

    For a translation-invariant metric, `origin` is subtracted from labels and predictions to preserve precision.
    """

    supports_negative_weights = True

    def __init__(
        self, metric: Metric, values: Sequence[Array], labels: Labels, origin: Array | float | None = None
    ) -> None:
        super().__init__(metric, values, labels)
        self.origin = origin
        self.is_on_host = True

    @cached_property
    def trials_per_call(self) -> int:
        gpu_trial_count = int(np.clip(GPU_VALUES_PER_CALL // self.values[0].size, 1, MAX_GPU_TRIALS_PER_CALL))
        return CPU_TRIALS_PER_CALL if is_cpu_device() else gpu_trial_count

    @cached_property
    def batches(self) -> CandidateBatches:
        from ensembler.scoring.jax_batches import make_centered_batches

        self.is_on_host = False
        return make_centered_batches(self.values, self.origin)

    @cached_property
    def distances(self) -> CandidateDistances:
        from ensembler.scoring.distances import CandidateDistances

        return CandidateDistances(self.batches)

    def center_values(self, values: Array) -> Array:
        return (values if self.origin is None else values - self.origin).astype(np.float32)

    def get_labels_and_weights(self, sample_weight: Array) -> tuple[jax.Array, jax.Array]:
        """Return both on the device. Labels with zero weight are overwritten, so that not even their range leaks."""
        import jax

        y = self.center_values(self.y_true) if self.y_true.dtype.kind == "f" else self.y_true.copy()
        y[sample_weight == 0] = y[np.argmax(sample_weight > 0)]
        return jax.device_put((y, sample_weight.astype(np.float32)))

    def compute_directional_derivatives(self, blend: Array, sample_weight: Array) -> tuple[Array, Array] | None:
        from ensembler.scoring.jit_kernels import compute_score_gradient

        if not self.metric.smooth:
            return None
        (y, device_weights), blend = self.get_labels_and_weights(sample_weight), self.center_values(blend)
        return self.distances.compute_directional_terms(
            blend, np.asarray(compute_score_gradient(self.metric, y, blend, device_weights)), sample_weight
        )

    def make_trial_scorer(self, trials: Trials) -> TrialScorer:
        import jax

        return partial(
            self._score_pairs,
            *self.get_labels_and_weights(trials.sample_weight),
            jax.device_put(self.center_values(trials.blend)),
        )

    def _score_pairs(
        self, y: jax.Array, sample_weight: jax.Array, blend: jax.Array, candidates: Array, weights: Array
    ) -> Array:
        import jax

        from ensembler.scoring.jit_kernels import score_trial_chunk

        batch_indices, offsets = np.divmod(candidates, self.batches.width)
        scores = np.empty(len(candidates))

        def score_batch(batch_index: int) -> None:
            batch, batch_trials = self.batches.get_batch(batch_index), np.flatnonzero(batch_indices == batch_index)
            for start in range(0, len(batch_trials), self.trials_per_call):
                chunk = batch_trials[start : start + self.trials_per_call]
                padded = np.resize(chunk, self.trials_per_call)
                padded_trials = offsets[padded].astype(np.int32), weights[padded].astype(np.float32)
                chunk_scores = score_trial_chunk(
                    self.metric, y, blend, sample_weight, batch, *padded_trials, len(chunk)
                )
                scores[chunk] = np.asarray(chunk_scores)[: len(chunk)]

        try:
            map_in_threads(score_batch, np.unique(batch_indices))
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise PluginError(
                f"The metric {self.metric.name!r} cannot be compiled ({type(error).__name__}). "
                "Write it with jax.numpy, or set `compiled = False` in its class."
            ) from error
        return scores
