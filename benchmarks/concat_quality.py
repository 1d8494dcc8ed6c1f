"""Concat accuracy by nested cross-validation. Usage: concat_quality.py DIR...

Each DIR is an output directory of `ensembler embed`. Every method gets the same five outer folds.
"""

import sys

import numpy as np

import ensembler

METHODS = {
    "`auto`": "auto",
    "`greedy_concat`": "greedy_concat",
    "`greedy_concat`, no screen": {"use": "greedy_concat", "screen": False},
}


def print_row(name, accuracy, row_count, member_count):
    print(
        f"| {name} | {accuracy:.4f} ± {(accuracy * (1 - accuracy) / row_count) ** 0.5:.4f} | {member_count:.3g} |",
        flush=True,
    )


def compare_methods(directory):
    print(f"\n{directory}\n\n| Method | Accuracy, with its standard error | Members |\n|---|---|---|")
    for name, search in METHODS.items():
        result = ensembler.concat(directory, metric="accuracy", search=search)
        held_out = result.held_out
        print_row(name, held_out.ensemble, held_out.rows, np.mean([len(fold.members) for fold in held_out.folds]))
    print_row("best single", held_out.best_single, held_out.rows, 1)
    print_row("all joined", held_out.mean_of_all, held_out.rows, result.record.candidates)


if __name__ == "__main__":
    for directory in sys.argv[1:]:
        compare_methods(directory)
