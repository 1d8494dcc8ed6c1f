"""The contents of `result.json`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated, Any, Literal

from pydantic import Field

from ensembler.data.layout import Layout
from ensembler.data.options import Options
from ensembler.evaluation.final_score import ScoreOnTestSet
from ensembler.evaluation.held_out import DeliveredModel, HeldOutSummary
from ensembler.results.view_names import ParsedViewName, parse_view_names
from ensembler.scoring.transforms import BlendSpace, QuantileKnots
from ensembler.search.ensemble import Ensemble, TiedCandidate
from ensembler.search.predictor import PostProcessor, Predictor

RECORD_FORMAT_VERSION: Literal[2] = 2


class MemberRecord(Options):
    name: str
    weight: float


class StepRecord(Options):
    """A search step that added the candidate `name` with `weight`. The first step has no gain."""

    name: str
    weight: float
    score: float
    gain: float | None
    seconds: float
    ties: tuple[TiedCandidate, ...] = ()
    final_weight: float | None = None
    """The candidate's weight when the search ended. Set only on the first step that added it."""
    model: str | None = None
    """This field and the following ones are set if `name` identifies an image view."""
    height: int | None = None
    width: int | None = None
    mirror: bool | None = None

    @classmethod
    def from_ensemble(cls, ensemble: Ensemble, sign: int, views: dict[str, ParsedViewName]) -> tuple[StepRecord, ...]:
        final_weights, records = dict(ensemble.weights), []
        for previous, step in zip((None, *ensemble.steps), ensemble.steps, strict=False):
            view = views.get(step.name)
            view_fields = {key: getattr(view, key, None) for key in ("model", "height", "width", "mirror")}
            gain = sign * (step.score - previous.score) if previous else None
            records.append(
                cls(**asdict(step), **view_fields, gain=gain, final_weight=final_weights.pop(step.name, None))
            )
        return tuple(records)


class EnsembleNode(Options):
    """A candidate, or an ensemble of `parts`, with its weight in the parent ensemble."""

    weight: float
    name: str | None = None
    parts: tuple[EnsembleNode, ...] = ()
    joined: bool = False
    steps: tuple[StepRecord, ...] = ()
    """The steps of a nested search."""

    @classmethod
    def from_ensemble(
        cls,
        part: Ensemble | str,
        sign: int,
        views: dict[str, ParsedViewName],
        weight: float = 1.0,
        is_nested: bool = False,
    ) -> EnsembleNode:
        if isinstance(part, str):
            return cls(weight=weight, name=part)
        parts = tuple(
            cls.from_ensemble(child, sign, views, child_weight, is_nested=True) for child, child_weight in part.parts
        )
        return cls(
            weight=weight,
            parts=parts,
            joined=part.is_concatenation,
            steps=StepRecord.from_ensemble(part, sign, views) if is_nested else (),
        )


class CurvePoint(Options):
    """A point on the curve of score against ensemble size."""

    members: int
    cost: float
    score: float
    held_out: float | None = None
    model: Literal["best_single", "truncated", "delivered", "unpruned"] = "truncated"
    """`best_single` is what `budget.members: 1` delivers. `truncated` is the delivered model's first members with
    their weights rescaled and nothing refitted, so a search with that budget can score differently. `unpruned`
    is the larger ensemble that `budget.prune` replaced."""


class ConcatRecord(Options):
    """Embeddings that are concatenated as the input of one head, and the weight of its predictions."""

    members: tuple[str, ...]
    weight: float


class EmbeddingsRecord(Options):
    """The head and its inputs, if the members are embeddings."""

    head: dict[str, Any]
    concats: tuple[ConcatRecord, ...]
    widths: dict[str, int]
    from_images: bool


class RunRecord(Options):
    """Scores are in the metric's own units and sign; a positive gain is an improvement."""

    format: Literal[1, 2] = RECORD_FORMAT_VERSION
    metric: str
    higher_is_better: bool
    search: str
    choice: str | None
    """The plan that the strategy selected, if it has several."""
    delivered: DeliveredModel
    search_score: float
    stop_reason: str
    interrupted: bool
    screened: bool
    members: tuple[MemberRecord, ...]
    held_out: HeldOutSummary | None
    test: ScoreOnTestSet | None = None
    """The final model's score on the test rows, if they have labels."""
    best_candidate: str | None = None
    """The candidate with the best score of its own on all rows. None in format 1."""
    suspects: tuple[str, ...] = ()
    """The candidates suspected of label leakage, with or without nested cross-validation."""
    steps: tuple[StepRecord, ...]
    curve: tuple[CurvePoint, ...]
    latencies: dict[str, float] = Field(default_factory=dict)
    """Each candidate's measured milliseconds for one row, if those are the costs in `curve`."""
    tree: EnsembleNode
    embeddings: EmbeddingsRecord | None = None
    trained: bool = False
    """Whether the members are models that this run trained, so that it predicts from images."""
    files: tuple[Annotated[str, Field(pattern=r"^(\w+/)+[\w-][\w.+-]*$")], ...] = ()
    """The files that the run wrote in subdirectories."""
    candidates: int
    rows: int
    device: str
    device_name: str | None = None
    seconds: float
    notes: tuple[str, ...]
    """How the inputs were interpreted."""
    layout: Layout
    space: BlendSpace
    finish: PostProcessor
    knots: dict[str, QuantileKnots]

    @property
    def sign(self) -> int:
        """The factor that turns a change of score into a gain."""
        return 1 if self.higher_is_better else -1

    @property
    def weights(self) -> dict[str, float]:
        """In the pool's order if every candidate is a member, so that positional inputs are unambiguous."""
        weights, pool = self.predictor.weights, self.layout.candidates
        return {name: weights[name] for name in pool} if set(pool) == set(weights) else weights

    @property
    def has_extractor(self) -> bool:
        """Whether the run predicts from raw inputs: images, or the columns of a table."""
        return self.trained or bool(self.layout.input_columns or (self.embeddings and self.embeddings.from_images))

    @property
    def views(self) -> dict[str, ParsedViewName]:
        """The candidates that are views of images."""
        from_images = self.trained or bool(self.embeddings and self.embeddings.from_images)
        return parse_view_names(self.layout.candidates, from_images)

    @property
    def predictor(self) -> Predictor:
        weights = {member.name: member.weight for member in self.members}
        return Predictor(task=self.layout.task, weights=weights, space=self.space, knots=self.knots, finish=self.finish)
