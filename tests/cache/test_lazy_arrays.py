import numpy as np
from numpy.testing import assert_array_equal

from ensembler.cache.resumable_array import MappedArrays, VisionCache


def test_mapped_arrays_slice_keeps_type_and_paths():
    cache = VisionCache()
    entries = [cache.get_entry(key, 2) for key in "abc"]
    for index, entry in enumerate(entries):
        entry.write_rows(0, np.full((2, 1), index))
    subset = MappedArrays(cache, entries)[1:]
    assert isinstance(subset, MappedArrays)
    assert subset.paths == [entry.path for entry in entries[1:]]
    assert_array_equal(list(subset), [[[1], [1]], [[2], [2]]])
