"""The choices that only a backend with the limits for them gets: jobs that reduce, and transposed products."""

from dataclasses import replace

import pytest
from schedule.graphs import LIMITS, Program

from npufuse.ir.expr import Array
from npufuse.ir.prims import F32


def product(p, left, right):
    result = p.array((left.shape[0], right.shape[1]), F32)
    p.product(result.view, (left.view, right.view))
    return result


def transposed(x):
    return Array(x.view._replace(shape=x.shape[::-1], strides=x.strides[::-1]))


@pytest.mark.parametrize(("is_chained", "expected"), [(False, [2]), (True, [1, 1])])
def test_a_small_reduction_waits_for_its_like_unless_it_is_needed(is_chained, expected):
    p = Program()
    first = p.sum(product(p, p.random(4, 5), p.random(5, 6)), [1])
    second = p.sum(product(p, first if is_chained else p.random(4, 1), p.random(1, 7)), [1])
    p.check(first, second, limits=replace(LIMITS, reducing_jobs=True))
    assert [len(step.geometries) for step in p.schedule.steps if step.kernel] == expected


@pytest.mark.parametrize("obstacle", [None, "the product is kept", "the target is read", "the target is a factor"])
def test_a_product_that_is_only_transposed_is_computed_transposed(obstacle):
    p = Program()
    target = p.random(6, 4)
    left = transposed(target) if obstacle == "the target is a factor" else p.random(4, 6)
    result = product(p, left, p.random(6, 6))
    kept = [result] if obstacle == "the product is kept" else []
    if obstacle == "the target is read":
        kept.append(product(p, target, p.random(4, 3)))
    p.write(target, transposed(result))
    p.check(target, *kept, limits=replace(LIMITS, transposes_products=True))
    assert any(step.kernel for step in p.schedule.steps) == bool(obstacle)
