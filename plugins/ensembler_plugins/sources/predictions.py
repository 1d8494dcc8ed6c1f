"""Candidates that are files of out-of-fold predictions."""

from ensembler import Dataset, Source
from ensembler.extend import FileOptions, Inspection, LabelOptions, MetricRequirements, SubmissionOptions


class Predictions(FileOptions, Source):
    """Out-of-fold predictions in CSV, Parquet or NumPy files."""

    name = "predictions"

    def inspect_files(
        self, labels: LabelOptions, submission: SubmissionOptions, needs: MetricRequirements | None
    ) -> Inspection:
        """Load the files, and return all errors. Without `needs`, the task is inferred from the data."""
        from ensembler.extend import inspect_files  # Late, since listing components should not load a table library.

        return inspect_files(self, labels, submission, needs)

    def load(self, labels: LabelOptions, submission: SubmissionOptions, needs: MetricRequirements) -> Dataset:
        from ensembler.extend import require_valid_dataset

        return require_valid_dataset(self.inspect_files(labels, submission, needs))
