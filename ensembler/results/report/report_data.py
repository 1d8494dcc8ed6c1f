"""The report's inputs besides the record. The analyses run only when a report is written."""

from collections.abc import Callable
from dataclasses import dataclass

from ensembler.results.candidate_table import CandidateSummary
from ensembler.results.report.error_analysis import ErrorAnalysis
from ensembler.results.report.member_analysis import MemberAnalysis
from ensembler.results.view_names import ParsedViewName
from ensembler.search.fitter import FittedEnsemble


@dataclass(frozen=True)
class ReportData:
    member_analysis: MemberAnalysis
    error_analysis: ErrorAnalysis
    view_scores: dict[str, float]
    """The score of each candidate that is an image view."""
    use_umap: bool
    get_candidates: Callable[[], tuple[CandidateSummary, ...]]

    @classmethod
    def from_fit(
        cls,
        fit: FittedEnsemble,
        error_analysis: ErrorAnalysis,
        views: dict[str, ParsedViewName],
        umap: bool,
        get_candidates: Callable[[], tuple[CandidateSummary, ...]],
    ) -> "ReportData":
        names = fit.problem.pool.names
        scores = {
            name: float(fit.problem.candidate_estimates.scores[index])
            for index, name in enumerate(names)
            if name in views
        }
        return cls(MemberAnalysis.from_fit(fit), error_analysis, scores, umap, get_candidates)
