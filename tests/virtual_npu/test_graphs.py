"""Kernels that are captured into an `NPUGraph`, and replayed on new values."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.testing import assert_close

import npufuse
from npufuse.refusal import Refusal

SIZE = 1000


def affine(x):
    return x * 2 + 1


def assert_replays(graph, static, result, function):
    for _ in range(2):
        host = torch.randn(static.shape)
        static.detach().copy_(host)
        graph.replay()
        assert_close(result.detach().cpu(), function(host))


@pytest.fixture
def graph():
    return torch.npu.NPUGraph()


@pytest.fixture
def static():
    return torch.randn(SIZE).npu()


def test_a_block_inside_a_capture(cann, graph, static):
    with torch.npu.graph(graph), npufuse.fusion() as report:
        result = affine(static)
    launches = cann.calls("aclrtLaunchKernelWithHostArgs")
    assert_replays(graph, static, result, affine)
    assert (report.launches, report.ops_eager, cann.calls("aclrtLaunchKernelWithHostArgs")) == (1, 0, launches)


def test_a_capture_inside_a_block_holds_just_its_own_calls(graph):
    count, side = torch.zeros(SIZE).npu(), torch.npu.Stream()
    with torch.npu.stream(side), npufuse.fusion():
        count.mul_(2).add_(1)
        graph.capture_begin()
        count.mul_(2).add_(3)
        graph.capture_end()
        count.mul_(2).add_(5)
        graph.replay()
        count.mul_(2).add_(7)
        graph.replay()
        assert set(count.tolist()) == {((1 * 2 + 5) * 2 + 3) * 4 + 7 * 2 + 3}


def test_a_kernel_that_is_not_yet_built_is_waited_for_and_captured(graph, static):
    def new(x):
        return (x - 3).abs().neg()

    with torch.npu.graph(graph), npufuse.fusion() as report:
        result = new(static)
    assert (report.launches, report.compiles) == (1, 1)
    assert_replays(graph, static, result, new)


def test_without_waiting_torch_npus_ops_are_captured_in_its_place(graph, static):
    with torch.npu.graph(graph), npufuse.fusion(min_numel=0, compile="background") as report:
        result = static.view(10, 100)[:, :50].clone().view(10, 5, 10)[:, :, :3].clone()
    assert {reason for _, reason in report.fallbacks} == {Refusal.STILL_BUILDING}
    assert_replays(graph, static, result, lambda x: x.view(10, 10, 10)[:, :5, :3])


def test_temporaries_and_workspaces_stay_in_the_graphs_pool(graph):
    def centred(x):
        y = affine(x)
        return y - y.amax()

    static, side = torch.randn(1 << 19).npu(), torch.npu.Stream()
    with torch.npu.graph(graph, stream=side), npufuse.fusion() as report:
        result = centred(static)
    assert report.launches > 1
    with torch.npu.stream(side):  # These would get any block that had gone back to the common pool.
        others = [torch.full((size,), 7.0).npu() for size in (128, 1024, 4096, 1 << 19) for _ in range(3)]
    assert_replays(graph, static, result, centred)
    assert all(other.cpu().eq(7).all() for other in others)


def test_a_result_that_only_a_weak_alias_keeps_is_still_written(graph, static):
    with torch.npu.graph(graph), npufuse.fusion():
        result = torch_npu._C._weak_ref_tensor(affine(static))
    assert_replays(graph, static, result, affine)


def test_a_training_step(graph):
    def step(x, weights, seed):
        result = F.rms_norm(x * weights[0], (200,), weights[1], 1e-6)
        gradients = torch.autograd.grad(result, weights, seed)
        with torch.no_grad():
            torch._foreach_add_(weights, torch._foreach_mul(gradients, -0.01))

    x, seed, weights = torch.randn(5, 200), torch.randn(5, 200), [torch.randn(200).requires_grad_() for _ in range(2)]
    static, there = x.npu(), (seed.npu(), [weight.detach().npu().requires_grad_() for weight in weights])
    with npufuse.fusion(min_numel=0) as report, torch.npu.graph(graph):
        step(static, there[1], there[0])
    assert report.ops_eager == 0
    for _ in range(3):
        static.copy_(x.normal_())
        graph.replay()
        step(x, weights, seed)
    assert_close(there[1], weights, check_device=False)


@pytest.mark.parametrize("kind", [torch.npu.Stream, lambda: torch.Stream("npu")], ids=["torch_npu", "unwrappable"])
def test_a_branch_on_a_second_stream(graph, static, kind):
    main, side = torch.npu.Stream(), kind()
    origin = main if kind is torch.npu.Stream else torch.Stream(*private_key(main))
    with npufuse.fusion() as report, torch.npu.graph(graph, stream=main):
        side.wait_stream(origin)
        with torch.npu.stream(side) if kind is torch.npu.Stream else side:
            middle = affine(static)
        origin.wait_stream(side)
        result = affine(middle)
    assert report.launches == 2
    assert_replays(graph, static, result, lambda x: affine(affine(x)))


def private_key(stream):
    return stream.stream_id, stream.device_index, stream.device_type


def test_the_backward_of_a_graph_with_branches(graph, static):
    main, side, weight = torch.npu.Stream(), torch.npu.Stream(), torch.ones(SIZE).npu().requires_grad_()
    with npufuse.fusion(min_numel=0) as report, torch.npu.graph(graph, stream=main):
        first = weight.clone()
        side.wait_stream(main)
        with torch.npu.stream(side):
            second = affine(first)
        main.wait_stream(side)
        (gradient,) = torch.autograd.grad(second, weight, static)
    assert not report.fallbacks
    assert_replays(graph, static, gradient, lambda seed: seed * 2)


@pytest.mark.parametrize("option", ["verify", "synchronize"])
def test_options_that_wait_for_the_device_leave_a_capture_to_torch_npu(graph, static, option):
    with torch.npu.graph(graph), npufuse.fusion(**{option: True}) as report:
        result = static.clone()
    assert {reason for _, reason in report.fallbacks} == {Refusal.GRAPH_CAPTURE}
    assert_replays(graph, static, result, torch.clone)


def test_a_step_that_was_too_short_to_fuse_is_fused_for_a_graph(graph, static):
    """The host's time is then spent once, and the kernels' time is saved at every replay."""
    step = npufuse.fusion(affine)
    for _ in range(8):
        step(static)
    before = step.report.launches
    with torch.npu.graph(graph):
        result = step(static)
    assert step.report.launches == before + 1
    assert_replays(graph, static, result, affine)


def test_a_compiled_function(graph, static):
    compiled = torch.compile(affine, backend="npufuse")
    compiled(static)
    with torch.npu.graph(graph):
        result = compiled(static)
    assert_replays(graph, static, result, affine)
