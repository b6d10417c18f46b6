"""The overlap tests may be cautious, but never wrong. Each is checked against the sets of bytes."""

import itertools
import random

from npufuse.ir.prims import BF16, F32
from npufuse.ir.view import View, covers, may_overlap, may_overlap_itself, same_elements


def starts(view):
    indices = itertools.product(*map(range, view.shape))
    return [view.offset + view.dtype.size * sum(i * s for i, s in zip(at, view.strides, strict=True)) for at in indices]


def byte_set(view):
    return {start + byte for start in starts(view) for byte in range(view.dtype.size)}


def random_view(generator):
    rank, dtype = generator.randint(0, 3), generator.choice([F32, F32, BF16])
    shape = tuple(generator.randint(1, 4) for _ in range(rank))
    strides = tuple(generator.choice([0, 1, 1, 2, 3, 4, 8, 12]) for _ in range(rank))
    return View(0, dtype, dtype.size * generator.randint(0, 6), shape, strides)


def test_against_the_sets_of_bytes():
    generator = random.Random(0)
    for _ in range(20_000):
        first, second = random_view(generator), random_view(generator)
        ours, theirs = byte_set(first), byte_set(second)
        assert may_overlap(first, second) or not ours & theirs
        assert not covers(first, second) or theirs <= ours
        assert not same_elements(first, second) or ours == theirs
        assert may_overlap_itself(first.shape, first.strides) or len(set(starts(first))) == len(starts(first))


def test_column_ranges_are_told_apart():
    matrix = View(0, F32, 0, (4, 8), (8, 1))
    assert not may_overlap(matrix.narrow(1, 0, 4), matrix.narrow(1, 4, 4))
    assert not may_overlap(matrix.narrow(1, 0, 4, 2), matrix.narrow(1, 1, 4, 2))
