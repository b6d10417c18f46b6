"""Sums over columns that share a kernel with a reduction of the rows, and those that must not."""

import math

import pytest
import torch
from ops.oracle import assert_as_eager, fused, widened
from ops.test_launches import rms_norm

from npufuse.backends.ascend.simulator.runtime import collect_counts
from npufuse.runtime import flush
from npufuse.runtime.planning import schedule_calls
from npufuse.schedule import KernelCall

ROWS, COLUMNS = 525, 503  # Just enough elements to qualify.
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["cpu", "ascend-sim"])
def parity(op_parity, request):
    """On Ascend, one more launch adds up the cores' partial totals."""

    def check(*args, launches=None, **options):
        launches = launches and launches + (request.param == "ascend-sim")
        op_parity(*args, backends=request.param, launches=launches, **options)

    return check


@pytest.fixture
def totals(monkeypatch):
    """How many totals each kernel has, among those that are planned from now on."""
    counts = []

    def spy(*args):
        schedule = schedule_calls(*args)
        works = [work for step in schedule.steps for work in step.parts]
        counts.extend(len(work.kernel.column_sums) for work in works if isinstance(work, KernelCall))
        return schedule

    monkeypatch.setattr(flush, "schedule_calls", spy)
    return counts


def whole(*shape, dtype=torch.float32):
    """Numbers whose sums are exact in any order and in every float type. Eager's layer norm adds in 16 bits."""
    return torch.randint(-1, 2, shape).to(dtype)


def layer_norm_backward(grad, x, weight):
    mean, scale = x[:, 9:10].clone(), x[:, 10:11].abs() + 1
    return torch.ops.aten.native_layer_norm_backward(grad, x, weight.shape, mean, scale, weight, weight, [True] * 3)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rms_norm_backward(parity, totals, dtype):
    x = (torch.randn(3, ROWS // 3, COLUMNS) * 16).round().to(dtype) / 16  # Its squares add up exactly in any order.
    weight = torch.randn(COLUMNS, dtype=dtype)
    expected = [1] if dtype is torch.float32 else [1, 0]  # A second kernel rounds the sums to 16 bits.
    parity(rms_norm, x.requires_grad_(), weight.requires_grad_(), launches=len(expected))
    assert totals == expected


@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_norm_backward_with_special_values(parity, totals, dtype):
    grad, x = whole(2, ROWS, COLUMNS, dtype=dtype)
    grad[0, 0], grad[-1, -1], grad[7, 3], grad[300, 3] = math.nan, math.inf, math.inf, -math.inf
    strided = {"ascend-sim": "inner_stride"}  # The two columns that stand in for the statistics.
    parity(layer_norm_backward, grad, x, whole(COLUMNS, dtype=dtype), launches=2, refusal=strided)
    assert totals == [2, 0]


def test_a_layer_norm_written_out_reads_each_input_once_and_repeats_its_bits():
    def gradients(upstream, x, weight, bias):
        centered = x - x.mean(-1, keepdim=True)
        y = centered * (centered.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight + bias
        return torch.autograd.grad(y, (x, weight, bias), upstream)

    shapes = [(4 * ROWS, COLUMNS)] * 2 + [(COLUMNS,)] * 2
    args = [torch.randn(shape, requires_grad=index > 0) for index, shape in enumerate(shapes)]
    with collect_counts() as launches, fused("ascend-sim"):
        ours = gradients(*args)
    with fused("ascend-sim"):
        again = gradients(*args)
    assert len(launches) == 2
    assert sum(counts.bytes_read + counts.bytes_written for counts in launches) <= 1.1 * 3 * args[0].nbytes
    assert_as_eager(ours, gradients(*args), lambda: gradients(*widened(args)))
    assert all(map(torch.equal, ours, again))


def both_ways(x):
    return x.sum(1), x.sum(0)


def accumulated(x, running):
    scaled = x * running
    running.mul_(2).add_(scaled.sum(0))
    x.sub_(scaled.amax(1, keepdim=True))


def totals_alone(x, _):
    return (x - x.amin(1, keepdim=True)).sum(0)


def rows_on_either_side(x, weight):
    top, shifted = x.amax(1, keepdim=True), x + weight
    first = shifted.sum(0)
    return first, (top * (shifted * 2)).sum(1)


@pytest.mark.parametrize("function", [accumulated, totals_alone, rows_on_either_side])
def test_any_formula_merges(parity, totals, function):
    parity(function, whole(ROWS, COLUMNS), whole(COLUMNS), exact=True, launches=2)
    assert totals == [1, 0]


def test_columns_that_are_dense_take_the_place_of_rows(parity, totals):
    parity(both_ways, whole(ROWS, COLUMNS).t(), exact=True, launches=2)
    assert totals == [1, 0]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        pytest.param(both_ways, (ROWS, 99), id="few elements"),
        pytest.param(both_ways, (99, 3001), id="few rows"),
        pytest.param(both_ways, (161, 33_001), id="long rows"),
        pytest.param(lambda x: (x.sum(1), x.amax(0)), (ROWS, COLUMNS), id="not a sum"),
        pytest.param(lambda x: (x * x.sum(0)).sum(1), (ROWS, COLUMNS), id="rows need the total"),
        pytest.param(lambda x: (x * x.sum(0).amax()).sum(1), (ROWS, COLUMNS), id="cycle"),
        pytest.param(lambda x: (x.sum(2), x.sum(1)), (2, ROWS, COLUMNS), id="a sum for each batch"),
        pytest.param(lambda x: (x[..., 1:].sum((1, 2)), x[..., 1:].sum(0)), (ROWS, 2, COLUMNS), id="rows with gaps"),
        pytest.param(lambda x: (x.sum(0), x.copy_(x.t().amax(1))), (ROWS, ROWS), id="overwritten"),
    ],
)
def test_these_stay_apart(parity, totals, function, shape):
    parity(function, whole(*shape), exact=True)
    assert totals and not any(totals)
