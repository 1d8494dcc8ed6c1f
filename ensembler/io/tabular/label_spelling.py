"""Merging of text labels that differ only in case, whitespace or Unicode form."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ensembler.data.options import format_option
from ensembler.data.pool import Array
from ensembler.errors import InputError

MAX_CODE_LENGTH = 2
"""Labels up to this length may be distinct classes that differ only in case, as in `a` and `A`, or `CM` and `Cm`."""
MIN_CASE_SENSITIVE_PAIRS = 3
"""This many short labels in both cases indicate a case-sensitive alphabet rather than typos."""


def normalize_label(label: str) -> str:
    """The label in Unicode's composed form, with single spaces inside and none around it."""
    return " ".join(unicodedata.normalize("NFC", label).split())


def merge_label_spellings(labels: Array, origin: str, classes: Sequence[str] | None) -> tuple[Array, list[str]]:
    """Text labels with each class in its most frequent spelling, and the spellings that were replaced.

    Whitespace and Unicode form never distinguish classes. Case does only if `classes` lists both, or in an alphabet.
    """
    spellings, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    normalized = [normalize_label(spelling) for spelling in spellings.tolist()]
    cases: dict[str, set[str]] = defaultdict(set)
    for label in normalized:
        cases[label.casefold()].add(label)
    declared = set(map(normalize_label, classes or ()))
    variants = {folded: labels for folded, labels in cases.items() if len(labels) > 1 and not labels <= declared}
    short = [sorted(labels) for folded, labels in variants.items() if len(folded) <= MAX_CODE_LENGTH and folded != "no"]
    if len(short) >= MIN_CASE_SENSITIVE_PAIRS:
        variants = {}
    elif short and not classes:
        raise InputError(
            f"{origin} has the labels {short[0][0]!r} and {short[0][1]!r}, which may be one class or two. Spell them "
            f"alike, or give them different names, or for predictions list the classes with {format_option('classes')}."
        )
    class_keys = [label.casefold() if label.casefold() in variants else label for label in normalized]
    preferred: dict[str, str] = {}
    for index in np.argsort(-counts, kind="stable"):
        preferred.setdefault(class_keys[index], str(spellings[index]).strip())
    unified = np.array([preferred[key] for key in class_keys])
    replaced = [
        f"{old!r} as {new!r}" for old, new in zip(spellings.tolist(), unified.tolist(), strict=True) if old != new
    ]
    return (unified[codes], replaced) if replaced else (labels, [])
