"""The validation rules, in the order in which they run."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ensembler.data.layout import Layout
from ensembler.data.options import format_option
from ensembler.data.pool import Array, Labels
from ensembler.io.dataset import ValidationIssue
from ensembler.io.validation.association import check_pool_association, check_row_order
from ensembler.io.validation.column_order import check_column_order
from ensembler.io.validation.context import PoolContext, Violation
from ensembler.io.validation.inversion import check_inversion
from ensembler.io.validation.label_copies import check_label_copy
from ensembler.io.validation.long_format import check_long_format
from ensembler.io.validation.scales import check_scale
from ensembler.io.validation.statistics import MIN_ROW_COUNT
from ensembler.io.validation.transformed_values import check_log1p_scale, check_quantile_order
from ensembler.io.validation.unpredicted_rows import check_unpredicted_rows

CANDIDATE_RULES: dict[str, Callable[[Array, Labels, Layout], str | None]] = {
    "label_copy": check_label_copy,
    "scale": check_scale,
}
"""These depend on one candidate and the labels, so their results are cached with a parsed file."""

POOL_RULES: dict[str, Callable[[PoolContext], Iterator[Violation]]] = {
    "long_format": check_long_format,
    "unpredicted_rows": check_unpredicted_rows,
    "log1p_scale": check_log1p_scale,
    "quantile_order": check_quantile_order,
    "column_order": check_column_order,
    "inversion": check_inversion,
    "pool_association": check_pool_association,
    "row_order": check_row_order,
}
"""Statistical evidence against the reading, specific causes first. `confirm_alignment` skips these."""
_ASSOCIATION_RULES = ("inversion", "pool_association", "row_order")
"""These do not apply to a metric within groups, since such scores need not follow the labels across groups."""


def validate_candidate(values: Array, origin: str, labels: Labels, layout: Layout) -> tuple[ValidationIssue, ...]:
    """The first candidate rule that finite, aligned values violate."""
    for rule in CANDIDATE_RULES.values():
        if message := rule(values, labels, layout):
            return (ValidationIssue(f"{origin} {message}"),)
    return ()


def validate_pool(context: PoolContext) -> list[Violation]:
    """The violations of the pool rules, without those whose candidates an earlier rule already explains."""
    if len(context.scored_rows) < MIN_ROW_COUNT:
        return []
    violations = []
    explained: set[int] = set()
    requirements = context.label_table.requirements
    for name, rule in POOL_RULES.items():
        if name in _ASSOCIATION_RULES and requirements and requirements.needs_groups:
            continue
        for violation in rule(context):
            if not explained.issuperset(violation.indices):
                explained.update(violation.indices)
                message = f"{violation.message} If the reading is right, set {format_option('confirm-alignment')}."
                violations.append(replace(violation, message=message))
    return violations
