"""Candidates that are computed from the columns of a table."""

from ensembler import Dataset, Source
from ensembler.extend import BackboneList, LabelOptions, MetricRequirements, SubmissionOptions, TableOptions


class Table(TableOptions, Source):
    """One table with text, image and tabular columns, each embedded by n-grams, backbones or bins and indicators."""

    name = "table"
    gives = "embeddings"

    backbones: BackboneList = ()
    """Each text backbone embeds every text column, beside the built-in n-grams. Each image backbone embeds every
    image column."""

    def load(self, labels: LabelOptions, submission: SubmissionOptions, needs: MetricRequirements) -> Dataset:
        from ensembler.extend import build_table_dataset  # Late, so that listing components loads no table library.

        return build_table_dataset(self, labels, submission, needs)
