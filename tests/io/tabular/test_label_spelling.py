import unicodedata

import numpy as np
import pandas as pd
import pytest

from ensembler.errors import InputError


def make_misspelled_labels(y, names, variant):
    labels = np.array(names, dtype=object)[y]
    labels[np.flatnonzero(y)[:5]] = variant
    return labels


@pytest.mark.parametrize("variant", [unicodedata.normalize("NFD", "café au lait"), " café  au lait ", "CAFÉ au Lait"])
@pytest.mark.parametrize("form", ["array", "series", "file"])
def test_label_variants_merged_in_every_source(save, load, binary, variant, form):
    labels = make_misspelled_labels(binary.y, ["beer", "café au lait"], variant)
    y = {"array": labels, "series": pd.Series(labels), "file": save("y.csv", {"target": labels})}[form]
    loaded = load([binary.a], y).labels
    assert (loaded.classes, loaded.y.tolist()) == (("beer", "café au lait"), binary.y.tolist())


def test_short_labels_in_two_cases_rejected(load, binary):
    with pytest.raises(InputError, match="'Y' and 'y', which may be one class or two"):
        load([binary.a], make_misspelled_labels(binary.y, ["n", "y"], "Y"))


def test_listed_classes_keep_their_case(load, three):
    classes = ("Apple", "apple", "pear")
    assert load([three.a], np.array(classes)[three.y], classes=classes).labels.classes == classes


def test_alphabet_keeps_its_case(load):
    y = np.arange(60) % 6
    predictions = 0.5 * np.eye(6)[y] + 0.5 * np.random.default_rng(0).dirichlet(np.ones(6), 60)
    assert load([predictions], np.array(list("ABCabc"))[y]).labels.classes == tuple("ABCabc")
