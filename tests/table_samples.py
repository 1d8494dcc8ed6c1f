"""A small table of support tickets, and helpers that load it or run on it."""

from typing import ClassVar

import numpy as np
import polars as pl

import ensembler
from ensembler.columns.loader import inspect_table
from ensembler.columns.options import TableOptions
from ensembler.columns.rows import open_rows
from ensembler.data.options import LabelOptions, SubmissionOptions
from ensembler.data.pool import MetricRequirements
from ensembler_plugins.sources.table import Table

REQUIREMENTS = MetricRequirements("accuracy", frozenset({"binary", "multiclass"}), "decisions")
WORDS_BY_QUEUE = {"cards": ["card", "pin", "arrived", "chip"], "refunds": ["refund", "money", "charged", "twice"]}
COMMON_WORDS = ["my", "the", "please", "help", "why", "has", "not", "today", "again", "still"]


class LetterCounts(ensembler.Encoder):
    name = "letters"
    batches: ClassVar[list[list[str]]] = []
    load_counts: ClassVar[list[int]] = []

    def get_modality(self):
        return "text"

    def load_text_function(self):
        self.load_counts.append(1)

        def embed_texts(texts):
            self.batches.append(texts)
            return count_letters(texts)

        return embed_texts


def count_letters(texts):
    return np.array([[text.count(letter) for letter in "abcdefghijklmnopqrstuvwxyz"] for text in texts], np.float32)


def make_tickets(row_count=60, seed=0, **columns):
    generator = np.random.default_rng(seed)
    queues = generator.permutation(np.resize(list(WORDS_BY_QUEUE), row_count)).tolist()
    bodies = [
        " ".join([*generator.choice(COMMON_WORDS, 4), *generator.choice(WORDS_BY_QUEUE[queue], 2)]) for queue in queues
    ]
    frame = pl.DataFrame(
        {
            "ticket_id": [f"T{seed}-{row}" for row in range(row_count)],
            "body": bodies,
            "amount": generator.lognormal(size=row_count).round(2),
            "plan": generator.choice(["basic", "plus", "premium"], row_count),
            "queue": queues,
        }
    )
    return frame.with_columns(
        **{
            name: pl.Series(values) if isinstance(values, list | np.ndarray) else values
            for name, values in columns.items()
        }
    )


def make_rows(**columns):
    return open_rows(pl.DataFrame(columns, strict=False), "The data frame")


def inspect_tickets(table, labels=None, **options):
    return inspect_table(TableOptions(path=table, **options), LabelOptions(**labels or {"target": "queue"}), None)


def load_table_dataset(table, labels=None, sample=None, **options):
    label_options = LabelOptions(**labels or {"target": "queue"})
    return Table(path=table, **options).load(label_options, SubmissionOptions(sample=sample), REQUIREMENTS)


def run_on_table(table, members, out=None, registry=None, **options):
    """Fit a ridge head on the concatenation of `members`."""
    recipe = {
        "candidates": {"use": "table", "path": table, **options},
        "labels": {"target": "queue"},
        "metric": "accuracy",
        "head": "ridge",
        "budget": {"required": members, "members": len(members)},
        "holdout": 0,
        "umap": False,
    }
    return ensembler.run(recipe, out=out, registry=registry)
