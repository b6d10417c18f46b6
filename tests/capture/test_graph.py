"""What stays pending, what is stored, and what shares a kernel."""

import pytest
import torch

import npufuse
from npufuse import Flush, Refusal
from npufuse.runtime import flush


def fusion(backend="auto", **options):
    return npufuse.fusion(backend=backend, min_numel=0, **options)


def test_a_dead_result_is_never_computed(backend):
    x = torch.randn(16)
    with fusion(backend) as report:
        (x * 2).exp().sum()
    assert (report.ops_fused, report.launches) == (3, 0)


def test_overwritten_results_are_stored_once(backend):
    x = torch.randn(16)
    with fusion(backend) as report:
        y = (x * 2).relu_()
        torch.add(y, 1, out=y)
    assert report.launches == 1 and report.bytes_saved == 4 * x.nbytes
    assert torch.equal(y, (x * 2).relu() + 1)


def test_a_view_keeps_its_base_stored():
    x = torch.arange(8.0)
    with fusion():
        tail = (x + 1)[6:]
    assert tail.as_strided((8,), (1,), 0).tolist() == list(range(1, 9))


def test_item_and_unfused_ops_run_only_what_they_need():
    x, counter = torch.randn(16), torch.zeros(())
    with fusion() as report:
        y = x * 2
        counter += 1
        scale = counter.item()
        x.cumsum(0)
        assert report.flushes == {Flush.HOST_READ: 1} and report.ops_fused == 1
        y += scale
    assert report.launches == 2 and torch.equal(y, x * 2 + 1)


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.view(-1),
        lambda y: y.view(2, 2, 16).transpose(0, 1),
        lambda y: y[1:, 8:],
        lambda y: y[:1].expand(5, 16),
        lambda y: y.detach().unsqueeze(0),
    ],
)
def test_views_of_a_pending_value_stay_in_the_graph(op_parity, view):
    op_parity(lambda x: view(x * 2) + 1, torch.randn(4, 16), launches=1, exact=True)


def test_small_ops_run_eagerly_unless_they_touch_pending_values():
    x, bias = torch.randn(256, 256), torch.randn(256)
    with npufuse.fusion() as report:
        y = (x.sum(0) + bias * 2).abs()
        outer = (bias[:, None] - bias).abs()
    assert report.fallbacks == {("aten.mul.Tensor", Refusal.TOO_SMALL): 1} and report.ops_fused == 5
    torch.testing.assert_close(y, (x.double().sum(0) + bias * 2).abs().float())
    assert torch.equal(outer, (bias[:, None] - bias).abs())


def test_new_sizes_and_numbers_compile_nothing(backend):
    def step(rows, rate):
        x = torch.randn(rows, rows + 3)
        with fusion(backend) as report:
            y = (x * rate + rows).softmax(-1)
        torch.testing.assert_close(y, (x * rate + rows).softmax(-1))
        return report

    step(2, 0.5)
    reports = [step(rows, 0.9**rows) for rows in range(3, 20)]
    assert {(report.launches, report.compiles) for report in reports} == {(1, 0)}


def test_a_repeated_graph_is_not_planned_again(monkeypatch):
    data = torch.randn(100)

    def window(start):
        with fusion():
            result = data[start : start + 10] * start - data[start + 1 : start + 11]
        assert torch.equal(result, data[start : start + 10] * start - data[start + 1 : start + 11])

    window(2)
    monkeypatch.setattr(flush, "Plan", None)
    for start in range(3, 20):
        window(start)


def test_an_epilogue_reuses_a_dead_products_buffer(monkeypatch):
    a, b = torch.randn(2, 32, 32)
    outputs = []
    monkeypatch.setattr(torch, "mm", lambda *args, out, mm=torch.mm: outputs.append(mm(*args, out=out).data_ptr()))
    with fusion() as report:
        y = (a @ b).relu() * 2
    assert outputs == [y.data_ptr()] and (report.gemms, report.launches) == (1, 1)
    assert torch.equal(y, (a @ b).relu() * 2)


@pytest.mark.parametrize("keep", [False, True])
def test_the_cube_option_makes_one_launch_of_a_product_and_its_epilogue(op_parity, keep):
    def layer(x, weight, bias):
        product = torch.nn.functional.linear(x, weight, bias)
        return product.relu() * 2, product if keep else None

    x, weight, bias = (torch.randint(-3, 4, shape).half() for shape in ((20, 40), (24, 40), (24,)))
    reports = op_parity(layer, x, weight, bias, backends=["ascend-sim"], options={"cube": True}, exact=True, launches=1)
    assert (reports["ascend-sim"].gemms, reports["ascend-sim"].ops_fused) == (0, 3)


def test_other_devices_pass_through():
    x = torch.empty(512, 512, device="meta")
    with fusion() as report:
        y = (x + 1).sum(0)
    assert y.is_meta and y.shape == (512,)
    assert {reason for _, reason in report.fallbacks} == {Refusal.DEVICE}


def test_ascend_refuses_what_its_transfers_cannot_load(op_parity):
    x = torch.randn(6, 6)
    op_parity(lambda x: x + x.t(), x, launches=1)  # It is transposed on chip.
    op_parity(lambda x: x[:, ::2].unsqueeze(-1) + 1, x, refusal={"ascend-sim": Refusal.INNER_STRIDE})
    op_parity(lambda x: x[:, 1:4] + x[0, :3], x, launches=1)
    last = torch.randn(2, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    op_parity(lambda x, bias: x + bias, last, torch.randn(8, 1, 1), launches=1)
