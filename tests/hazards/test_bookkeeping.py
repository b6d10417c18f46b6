"""What a program can see of tensors besides their values, and values where tensors change under a pending op."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hazards.harness import SIZE, as_eager, block, pending, raised, sample
from torch import nn

from npufuse import Flush
from npufuse.frontend.mode.queue import MAX_ORPHANED_BYTES

CHANGES = {
    "data": lambda x: setattr(x, "data", x.data + 1),
    "set_": lambda x: x.set_(pending(8, 12)),
    "t_": torch.Tensor.t_,
    "unsqueeze_": lambda x: x.unsqueeze_(1),
    "resize_": lambda x: x.resize_(64 * SIZE).resize_(SIZE),
    "swap_tensors": lambda x: torch.utils.swap_tensors(x, pending(8, 12)),
    "own transpose": lambda x: x[:8].copy_(x[:8].t() * 2 + 1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("make", [sample, pending])
@as_eager
def test_operand_changes_after_the_call(make, change):
    x = make(SIZE // 8, 8)
    earlier = x * 2 + 1
    change(x)
    return earlier, x * 2 + 1, x


@as_eager
def test_result_lives_on_in_an_alias():
    aliases = pending().detach(), pending()[3:], pending().data, pending().view(torch.int32)
    gc.collect(0)
    return aliases


def test_queue_keeps_no_tensor_alive():
    with block() as report:
        x = sample()
        result, watcher = x * 2 + 1, weakref.ref(x)
        del x
        assert watcher() is None
    assert report.launches == 1
    assert not result.isnan().any()


def test_inputs_that_eager_would_have_freed_are_bounded():
    size = MAX_ORPHANED_BYTES // 16
    total, inputs, most = torch.zeros(size), weakref.WeakSet(), 0
    with block() as report:
        for _ in range(16):
            x = torch.empty(size).normal_(1, 0)
            inputs.add(x.untyped_storage())
            total += x
            most = max(most, len(inputs))
    assert most <= 9
    assert report.flushes[Flush.MEMORY]
    assert total.min() == total.max() == 16


@as_eager
def test_versions_count_the_programs_writes():
    x, result = sample(), pending()
    x.mul_(2)[:5].add_(1)
    torch._foreach_mul_([x], 2)
    before = x._version, result._version
    return before, x.tolist(), result.tolist(), x._version, result._version


@as_eager
def test_backward_notices_a_saved_tensor_that_was_overwritten():
    hidden = (sample().requires_grad_() * 2).relu()
    hidden.add_(1)
    return raised(hidden.sum().backward)[0], hidden + 1


@as_eager
def test_gradients_accumulate_and_are_not_shared():
    a, b = sample().requires_grad_(), sample().requires_grad_()
    for _ in range(2):
        hidden = (a + b).relu_()
        (hidden * hidden).sum().backward()
    a.grad.mul_(2)
    return a.grad, b.grad


def test_first_gradient_is_taken_over_without_a_copy():
    weight, made = sample().requires_grad_(), []
    weight.register_hook(lambda gradient: made.append(gradient.untyped_storage()))
    with block() as report:
        (weight * 2 * 3).backward(sample())
    assert weight.grad.untyped_storage() is made[0]
    assert report.launches


@as_eager
def test_model_copied_right_after_a_step():
    model = nn.Linear(8, SIZE // 8, bias=False)
    optimizer, copies = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5), []
    for _ in range(2):
        model.weight.grad = sample(SIZE // 8, 8)
        optimizer.step()
        copies.append(copy.deepcopy(model).state_dict())
    return copies


def test_deterministic_mode_fills_only_what_the_program_allocates():
    torch.use_deterministic_algorithms(True)
    try:
        with block(poison=False) as report:
            empty, result = torch.empty(SIZE), pending()
    finally:
        torch.use_deterministic_algorithms(False)
    assert empty.isnan().all()
    assert not result.isnan().any()
    assert report.launches == 1


def double_backward(x):
    x.requires_grad_()
    (first,) = torch.autograd.grad((x * x * x).sum(), x, create_graph=True)
    return torch.autograd.grad(first.sum(), x)


def forward_mode(x):
    from torch.autograd import forward_ad

    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, pending())
        return tuple(forward_ad.unpack_dual(dual * dual))


def anomaly(x):
    with torch.autograd.set_detect_anomaly(True):
        return raised((x.requires_grad_() * 0).sqrt().sum().backward)


TRANSFORMS = {
    "vmap of grad": lambda x: torch.func.vmap(torch.func.grad(lambda row: (row * row).sum()))(x.view(-1, 12)),
    "jvp": lambda x: torch.func.jvp(lambda y: y * y, (x,), (pending(),)),
    "functionalize": torch.func.functionalize(lambda x: (x * 2).add_(1)),
    "double backward": double_backward,
    "forward mode": forward_mode,
    "anomaly mode": anomaly,
}


@pytest.mark.filterwarnings("ignore:Error detected", "ignore:.*torch.jit")
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@as_eager
def test_transform(transform):
    return transform(pending())


def test_attention_keeps_its_fast_path():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), sample(SIZE // 48, 6, 8)
    with torch.no_grad():
        expected = layer(x * 2 + 1)
        with block() as report:
            actual = layer(x * 2 + 1)
    assert torch.equal(actual, expected)
    assert [op for op, _ in report.fallbacks] == ["aten._transformer_encoder_layer_fwd.default"]
    assert report.launches


def repeated(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).repeat(SIZE // 3 + 1, 1)


NAN, INF = float("nan"), float("inf")
ARITHMETIC = {
    "bfloat16 rounds after each op": lambda: (torch.rand(SIZE, dtype=torch.bfloat16) + 512) - 512,
    "bounds pass NaN on": lambda: [
        (x := repeated(NAN, -INF, INF, 3)).relu(),
        x.clamp(max=1),
        x.minimum(x.flip(1)),
        x.amax(1),
    ],
    "narrow integers wrap": lambda: [
        ((u := repeated(200, 255, 3, dtype=torch.uint8)) * u).int(),
        (i := repeated(2**31 - 1, 70000, -5, dtype=torch.int32)) + 1 > i,
    ],
    "floor division follows the remainder": lambda: (repeated(1, 7, -1, INF) * 1) // repeated(0.1, 0.7, INF, 3),
    "0-dim operands widen only the category": lambda: [
        sample().half() * torch.tensor(3, dtype=torch.float64),
        sample().short() * torch.tensor(0.5, dtype=torch.float64),
    ],
    "reductions ignore the lanes past a row": lambda: [
        (-sample(SIZE // n + 4, n).abs() - 1).amax(1) for n in (3, 19, 67)
    ],
    "long sums do not drift": lambda: [
        (torch.empty(1 << 22).normal_(0.3, 0) * 2).sum(),
        (torch.ones(1 << 12, dtype=torch.bfloat16) * 2).mean(),
    ],
    "channels-last stays": lambda: [
        (last := sample(SIZE // 48, 6, 4, 4).to(memory_format=torch.channels_last)) + sample(6, 1, 1),
        sample(SIZE // 48, 6, 4, 4) + last,
        F.relu(last[:, :1]),
    ],
}


@pytest.mark.parametrize("program", ARITHMETIC.values(), ids=ARITHMETIC)
@as_eager
def test_fusing_changes_no_arithmetic(program):
    return program()
