"""Index values, cross-entropy, and indexed loads and stores, as models use them."""

import pytest
import torch
from ops.oracle import fused, same_bits
from torch.nn import functional

import npufuse
from npufuse import Refusal


def labels(*shape, classes, ignored=None):
    target = torch.randint(classes, shape)
    return target if ignored is None else target.masked_fill(torch.rand(shape) < 0.3, ignored)


def fused_whole(reports):
    return not any(report.fallbacks for report in reports.values())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("weighted", "ignored", "smoothing"), [(False, -100, 0), (True, 3, 0), (False, -100, 0.1)])
def test_cross_entropy(op_parity, reduction, weighted, ignored, smoothing):
    def loss(x, target, weight):
        options = {"reduction": reduction, "ignore_index": ignored, "label_smoothing": smoothing}
        return functional.cross_entropy(x, target, weight, **options)

    x, weight = torch.randn(9, 70, requires_grad=True), torch.rand(70) if weighted else None
    for report in op_parity(loss, x, labels(9, classes=70, ignored=ignored), weight).values():
        assert {op for op, _ in report.fallbacks} <= {"aten.randn_like.default"}


def test_cross_entropy_of_images(op_parity):
    x, target = torch.randn(2, 5, 6, 20, requires_grad=True), labels(2, 6, 20, classes=5, ignored=255)
    op_parity(functional.cross_entropy, x, target, torch.rand(5), ignore_index=255)


def test_ignored_rows_count_for_nothing_whatever_they_hold(op_parity):
    x = torch.tensor([[torch.nan, torch.inf], [-torch.inf, -2.0], [1.0, -torch.inf]], requires_grad=True)
    op_parity(functional.nll_loss, x, torch.tensor([-100, 1, 0]), exact=True)
    op_parity(functional.nll_loss, x, torch.full((3,), -100), exact=True)  # The mean of nothing is NaN.


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, target: functional.cross_entropy(x, target, reduction="none"),
        lambda x, target: x.log_softmax(-1).gather(-1, target[:, None]).squeeze(-1),
    ],
    ids=["cross_entropy", "gather"],
)
def test_a_loss_is_one_pass_forward_and_one_backward(backend, loss):
    x, target, upstream = torch.randn(12, 300, requires_grad=True), labels(12, classes=300), torch.randn(12)
    expected = loss(x, target)
    with fused(backend) as forward:
        actual = loss(x, target)
    with fused(backend) as backward:
        gradient = torch.autograd.grad(actual, x, upstream)
    torch.testing.assert_close((actual, gradient), (expected, torch.autograd.grad(expected, x, upstream)))
    assert not forward.fallbacks and not backward.fallbacks
    assert forward.launches <= 2 and backward.launches == 1  # The second gives nll_loss its unused total weight.


def test_a_lone_pick_is_left_to_pytorch_which_reads_less():
    x, target = torch.randn(64, 4096), labels(64, classes=4096)
    with npufuse.fusion() as report:
        functional.nll_loss(x, target), x.gather(1, target[:, None])
    assert not report.launches


def test_a_picked_value_keeps_its_bits(backend):
    x = torch.tensor([[1, -0.0, torch.nan], [torch.nan, -torch.inf, 5], [torch.inf, 2, torch.nan]])
    with fused(backend) as report:
        picked = x.gather(1, torch.tensor([[1], [1], [2]]))
    assert report.launches and same_bits(picked, torch.tensor([[-0.0], [-torch.inf], [torch.nan]])).all()


BAD_CALLS = {
    "cross_entropy": lambda x, index: functional.cross_entropy(x, index),
    "embedding": lambda x, index: functional.embedding(index, x),
    "gather": lambda x, index: x.gather(1, index[:, None]),
    "index": lambda x, index: x[:, index],
    "index_add": lambda x, index: x.index_add(0, index, x),
    "scatter_add": lambda x, index: x.scatter_add(1, index[:, None], x),
    "binary_cross_entropy": lambda x, index: functional.binary_cross_entropy(x[0].sigmoid() * index, x[1].sigmoid()),
}


@pytest.mark.parametrize("name", BAD_CALLS)
@pytest.mark.parametrize("bad", [4, -5, 2**32 + 1])
def test_a_bad_index_raises_at_the_call_even_if_it_is_pending(backend, name, bad):
    x, index = torch.ones(4, 4), torch.tensor([0, 1, bad, 2])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        BAD_CALLS[name](x, index)
    with fused(backend):
        pending = x * 2
        with pytest.raises(expected.type) as actual:
            BAD_CALLS[name](pending / 2, index + 0)
    assert str(actual.value).partition("\n")[0] == str(expected.value).partition("\n")[0]
    assert torch.equal(pending, x * 2)


def test_embeddings_are_loads_of_the_kernel_that_uses_them(op_parity):
    def block(words, places, ids):
        summed = functional.embedding(ids, words) + places[torch.tensor([3, 0, -1, 2, 2])]
        return functional.layer_norm(summed, (48,))

    arguments = torch.randn(100, 48), torch.randn(9, 48), labels(3, 5, classes=100)
    assert op_parity(block, *arguments, backends="cpu")["cpu"].launches <= 2
    op_parity(block, *arguments, backends="ascend-sim", refusal=Refusal.INDEXED_LOAD)


def test_a_table_is_read_before_it_is_updated(op_parity):
    def step(table, ids):
        before = functional.embedding(ids, table)
        table.mul_(2)
        return before, table.index_select(0, ids), table.gather(0, ids[:, None].expand(-1, 20))

    assert fused_whole(op_parity(step, torch.randn(6, 20), labels(6, classes=6), exact=True, backends="cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [7, 500])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"scale_grad_by_freq": True}], ids=str)
def test_an_embeddings_gradient_has_eagers_bits(op_parity, dtype, rows, options):
    table, ids = torch.randn(rows, 33, dtype=dtype, requires_grad=True), labels(4, 10, classes=7)
    (report,) = op_parity(functional.embedding, ids, table, exact=True, backends="cpu", **options).values()
    assert {op for op, _ in report.fallbacks} <= {"aten.randn_like.default"}


def test_a_tied_embeddings_gradient_is_added_as_it_is_read():
    grad, ids, other = torch.randn(10, 64), labels(10, classes=1000), torch.randn(1000, 64)
    expected = other + torch.ops.aten.embedding_dense_backward(grad, ids, 1000, -1, False)
    with fused() as report:
        actual = other + torch.ops.aten.embedding_dense_backward(grad, ids, 1000, -1, False)
    assert torch.equal(actual, expected)
    assert report.launches == 1 and not report.fallbacks


def test_indices_that_meet_add_up_in_eagers_order(op_parity):
    def sums(x, index, source):
        spread = index[:, None].expand(-1, 20)
        added = (x * 2).index_add(0, index, source, alpha=0.5), (x * 3).scatter_add_(0, spread, source)
        return added, torch.index_put(x, [index - 5], source, accumulate=True) + 1

    assert fused_whole(op_parity(sums, torch.randn(5, 20), labels(40, classes=5), torch.randn(40, 20), exact=True))


def test_a_mask_as_an_index_is_refused_by_name(op_parity):
    op_parity(lambda x: x[x > 0], torch.randn(30), refusal=Refusal.MASK_INDEX)


def test_masks_made_of_index_values_are_never_stored(op_parity):
    def block(x):
        return (x.tril(1) + torch.eye(20, 30) + torch.ones(20, 30).triu_(-2)) * torch.arange(60.0, 0, -2)

    op_parity(block, torch.randn(20, 30), exact=True, launches=1)


def test_one_hot(op_parity):
    def block(x, target):
        return functional.one_hot(target, 30) * x

    for report in op_parity(block, torch.randn(9, 30), labels(9, classes=30), exact=True).values():
        assert {op for op, _ in report.fallbacks} <= {"aten.aminmax.default"}  # With which it checks the classes.


@pytest.mark.parametrize(
    ("bounds", "dtype"), [((0, 1, 0.1), None), ((300,), torch.bfloat16), ((2**24, 2**24 + 9), torch.float32)], ids=str
)
def test_a_range_that_needs_rounding_is_left_to_pytorch(op_parity, bounds, dtype):
    op_parity(lambda: torch.arange(*bounds, dtype=dtype), exact=True, refusal=Refusal.FRACTIONAL)


def test_a_range_beyond_int32(op_parity):
    op_parity(lambda: torch.arange(-(2**40), 2**41, 2**36 + 1), exact=True)


def test_the_first_extreme_wins_and_nan_is_the_extreme(op_parity):
    x = torch.randint(4, (6, 200)).float()
    x[1, 150], x[1, 170], x[2], x[3, 7] = torch.nan, torch.nan, -torch.inf, torch.inf
    reports = op_parity(lambda x: (x.argmax(1), x.argmin(0), x[2:].argmax(), *x.min(1)), x, exact=True)
    assert fused_whole(reports)


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.int64, -100), (torch.int32, 7.0), (torch.bool, 1), (torch.float, -0.0)]
)
def test_padding_takes_a_whole_number_in_any_dtype(backend, dtype, value):
    x = torch.ones(3, 9, dtype=dtype)
    with fused(backend) as report:
        padded = [functional.pad(x, (0, 8), value=each) for each in (0, value)]
    assert report.launches and not report.fallbacks
    assert same_bits(padded[1], functional.pad(x, (0, 8), value=value)).all()


def test_a_fraction_for_integers_is_refused_by_name(op_parity):
    op_parity(functional.pad, torch.arange(9), (0, 1), value=2.5, refusal=Refusal.FLOAT_FOR_INTEGER)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gradients_of_a_loops_steps_add_up_in_one_kernel(op_parity, dtype):
    def summed(rows):
        steps = zip(rows, (0, 5, -1), strict=True)
        return sum(torch.ops.aten.select_backward(row, (3, 12, 20), 1, step) for row, step in steps)

    op_parity(summed, torch.randn(3, 3, 20, dtype=dtype), exact=True, launches=1)
