"""One step of greedy concatenation: shortlist the candidates, score them with the probe, and break ties by CKA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

from ensembler import Probe, Problem
from ensembler.extend import (
    SCORE_RELATIVE_TOLERANCE,
    Array,
    LinearCka,
    TiedCandidate,
    compute_weighted_sum,
    find_best_candidate,
    from_logits,
    to_logits,
)

CONCAT_SHORTLIST_SIZE = 5
SCREENING_WEIGHTS = (0.2, 0.5)
CKA_DECIMALS = 5


@dataclass(frozen=True)
class ConcatState:
    """The concatenated embeddings, and the probe's out-of-fold predictions on them."""

    names: tuple[str, ...]
    y_pred: Array
    score: float
    ties: tuple[TiedCandidate, ...] = ()

    @property
    def name(self) -> str:
        return self.names[-1]

    @property
    def weight(self) -> float:
        return 1 / len(self.names)

    @property
    def members(self) -> dict[str, float]:
        return dict.fromkeys(self.names, self.weight)


@dataclass(frozen=True)
class ConcatStep:
    """`screening_loss` ranks the candidates before any probe is fitted. If it is None, all are fitted."""

    problem: Problem
    probe: Probe
    screening_loss: Callable[[Array], float] | None

    def create_initial_state(self) -> ConcatState:
        problem = self.problem
        first_names = [problem.first_candidate] if problem.first_candidate else []
        names = tuple(dict.fromkeys([*first_names, *problem.budget.required])) or (find_best_candidate(problem),)
        y_pred = self.probe.selector.get_oof_predictions(names)
        return ConcatState(names, y_pred, problem.score(y_pred))

    def find_next_state(self, state: ConcatState, score_threshold: float) -> ConcatState | None:
        problem, sign, selector = self.problem, self.problem.sign, self.probe.selector
        allowed_names = compress(problem.pool.names, problem.budget.get_allowed_mask(problem.pool.names, state.names))
        pending = self._rank_candidates(state, [name for name in allowed_names if name not in state.names])
        batch_size = CONCAT_SHORTLIST_SIZE if self.screening_loss else len(pending)
        tie_tolerance = abs(score_threshold - state.score) + SCORE_RELATIVE_TOLERANCE * abs(score_threshold)
        scores: dict[str, float] = {}
        tied: list[str] = []
        while pending:
            batch, pending = pending[:batch_size], pending[batch_size:]
            scores |= zip(batch, map(problem.score, selector.predict_extensions(state.names, batch)), strict=True)
            improved = {name: sign * score for name, score in scores.items() if sign * score > sign * score_threshold}
            tied = sorted(name for name, score in improved.items() if score >= max(improved.values()) - tie_tolerance)
            if batch[-1] not in tied:  # Otherwise the tie may extend into the next batch.
                break
        problem.control.has_screened |= bool(pending)
        if not tied:
            return None
        ties = [TiedCandidate(name, scores[name], self._cka(state.names, name)) for name in tied if len(tied) > 1]
        name = min(ties, key=lambda tie: round(tie.correlation, CKA_DECIMALS)).name if ties else tied[0]
        names = (*state.names, name)
        return ConcatState(names, selector.get_oof_predictions(names), scores[name], tuple(ties))

    @cached_property
    def _cka(self) -> LinearCka:
        return LinearCka(self.probe, self.screening_loss is not None)

    def _rank_candidates(self, state: ConcatState, names: Sequence[str]) -> list[str]:
        """Sort by the loss of a weighted average of the current outputs (logits, for classes) and the candidate's."""
        problem, task, screening_loss = self.problem, self.problem.labels.task, self.screening_loss
        if screening_loss is None or len(names) <= CONCAT_SHORTLIST_SIZE:
            return list(names)
        current = to_logits(state.y_pred, task) if problem.is_classification else state.y_pred

        def estimate_loss(name: str) -> float:
            candidate = to_logits(problem.values(name), task) if problem.is_classification else problem.values(name)
            terms = ([(current, 1 - weight), (candidate, weight)] for weight in SCREENING_WEIGHTS)
            return min(
                screening_loss(from_logits(outputs, task) if problem.is_classification else outputs)
                for outputs in map(compute_weighted_sum, terms)
            )

        return sorted(names, key=estimate_loss)
