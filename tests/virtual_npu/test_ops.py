"""The ops that differ on an NPU: torch_npu's own, its whole composites, and its layouts."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.testing import assert_close

import npufuse
from npufuse.refusal import Refusal

aten = torch.ops.aten


def fused(function, *tensors):
    operands = [tensor.npu() for tensor in tensors]
    with npufuse.fusion(min_numel=0) as report:
        result = function(*operands)
    return result, report


def in_nz(*shape):
    torch.npu.config.allow_internal_format = True
    try:
        return torch_npu.empty_with_format(shape, dtype=torch.half, device="npu", acl_format=29)
    finally:
        torch.npu.config.allow_internal_format = False


@pytest.mark.parametrize("dim", [0, -1])
def test_swiglu_of_a_pending_result(dim):
    x = torch.randn(10, 96).bfloat16()
    result, report = fused(lambda x: torch_npu.npu_swiglu(x * 2, dim), x)
    assert_close(result.cpu(), npufuse.swiglu(x * 2, dim))
    assert report.ops_eager == 0 < report.launches


def test_swiglu_of_an_odd_size_is_left_to_torch_npu():
    _, report = fused(torch_npu.npu_swiglu, torch.randn(4, 7))
    assert (report.launches, report.ops_eager) == (0, 1)


def rms_norm_on_the_host(x, weight):
    return F.rms_norm(x.float(), weight.shape, weight.float(), 1e-3).to(x.dtype)


def rotary_on_the_host(x, cos, sin):
    cos, sin, wide = cos.to(x.dtype).float(), sin.to(x.dtype).float(), x.float()
    first, second = wide.chunk(2, -1)
    return (wide * cos + torch.cat((-second, first), -1) * sin).to(x.dtype)


F32, BF16 = torch.float32, torch.bfloat16
FUSED_BY_THE_VENDOR = {
    "rms_norm": (lambda x, weight: torch_npu.npu_rms_norm(x, weight, 1e-3)[0], rms_norm_on_the_host),
    "rotary_mul": (torch_npu.npu_rotary_mul, rotary_on_the_host),
    "swiglu": (torch_npu.npu_swiglu, npufuse.swiglu),
}


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("rms_norm", [((3, 5, 2, 24), BF16), ((2, 24), F32)]),
        ("rotary_mul", [((2, 3, 5, 32), F32), ((1, 1, 5, 32), F32), ((1, 1, 5, 32), F32)]),
        ("rotary_mul", [((1, 1, 5, 32), BF16), ((1, 1, 5, 32), F32), ((1, 1, 5, 32), F32)]),
        ("swiglu", [((7, 64), BF16)]),
    ],
)
def test_the_vendors_fused_ops_and_their_backwards(name, operands):
    def results(function, inputs):
        y = function(*(x.requires_grad_() for x in inputs))
        return y, *torch.autograd.grad(y, inputs, y.detach())

    theirs, reference = FUSED_BY_THE_VENDOR[name]
    hosts = [torch.randn(shape).to(dtype) for shape, dtype in operands]
    found, report = fused(lambda *inputs: results(theirs, inputs), *hosts)
    assert report.launches and not report.fallbacks
    assert_close(found, results(reference, hosts), check_device=False)


def test_the_vendors_fused_ops_give_its_dtypes_shapes_and_strides(idle_device):
    def layouts():
        npu, x = torch.ops.npu, torch.empty(2, 7, 3, 48, dtype=BF16, device="npu").transpose(1, 2)
        table, weight = torch.empty(1, 1, 7, 48, device="npu"), x.new_empty(48)
        y, scale = npu.npu_rms_norm(x, weight)
        results = [y, scale, *npu.npu_rms_norm_backward(x, x, weight, scale), npu.npu_rotary_mul(x, table, table)]
        results += [*npu.npu_rotary_mul_backward(x, x, table, table), npu.npu_swiglu_backward(x[..., :24], x)]
        return [(each.dtype, each.shape, each.stride()) for each in results]

    found, report = fused(layouts)
    assert found == layouts() and report.ops_fused == 5 and not report.fallbacks


def test_by_default_a_fused_op_of_the_vendor_is_taken_only_to_join_its_neighbour(idle_device):
    x, weight = torch.empty(4096, 1040, dtype=BF16, device="npu"), torch.empty(1040, dtype=BF16, device="npu")
    with npufuse.fusion() as report:
        _results = torch_npu.npu_rms_norm(x, weight), torch_npu.npu_rms_norm(x + x, weight)
    assert dict(report.fallbacks) == {("npu.npu_rms_norm.default", Refusal.ALONE): 1}
    assert (report.launches, report.ops_fused) == (1, 2)


def test_dtype_cast_and_its_backward():
    x, seed = torch.randn(9, 50), torch.randn(9, 50).half()

    def both_ways(x, seed):
        y = torch.ops.npu._npu_dtype_cast(x.requires_grad_(), torch.half)
        return y, *torch.autograd.grad(y, x, seed)

    results, report = fused(both_ways, x, seed)
    assert_close([result.cpu() for result in results], [x.half(), seed.float()], rtol=0, atol=0)
    assert (report.ops_fused, report.ops_eager) == (2, 0)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: (x * 2)[:, :40].contiguous(), id="contiguous"),
        pytest.param(lambda x: (x * 2).softmax(-1), id="softmax"),
        pytest.param(lambda x: x.log().isfinite(), id="isfinite"),
        pytest.param(lambda x: aten.silu_backward(x * 2, x), id="silu_backward"),
        pytest.param(lambda x: (x * 2).half(), id="to"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_composites_with_a_kernel_of_their_own_still_fuse(function, mode):
    x = torch.randn(12, 72)
    with mode():
        result, report = fused(function, x)
    assert_close(result.cpu(), function(x))
    assert report.ops_eager == 0 < report.launches, report


def test_matmul_stays_pending_between_kernels(vendor):
    x, weight = torch.randn(3, 8, 32), torch.randn(32, 16)
    result, report = fused(lambda x, weight: ((x * 2) @ weight).relu(), x, weight)
    assert_close(result.cpu(), ((x * 2) @ weight).relu())
    assert (report.launches, report.gemms, sum(report.flushes.values())) == (2, 1, 1)


@pytest.mark.parametrize("kind", ["linear", "linear on a strided batch", "batched"])
def test_matmul_and_its_backward_stay_in_one_graph(vendor, kind):
    def gradients(x, weight, seed):
        x, weight = x.requires_grad_(), weight.requires_grad_()
        left = x.transpose(0, 1) if "strided" in kind else x
        (left @ weight.mT).backward(seed)
        return x.grad, weight.grad

    hosts = [torch.randn(3, 3, 20), torch.randn(*[3] * (kind == "batched"), 12, 20), torch.randn(3, 3, 12)]
    found, report = fused(gradients, *hosts)
    assert_close(found, gradients(*hosts), check_device=False, check_stride=True)
    assert report.gemms >= 2 and not report.fallbacks and report.ops_fused >= 0
    assert kind != "linear" or report.launches == 0  # The weight's gradient needs no transposing copy.


def test_a_product_of_views_leaves_their_storages_descriptions_alone():
    """torch_npu keeps a shape and a format beside each storage, and `npu_combine_tensors` goes by them."""
    x = torch.randn(2, 3, 8, 16).npu()
    with npufuse.fusion(min_numel=0) as report:
        result = (x * 2)[0, 1] @ x[1, 2, :4].t()
    assert report.gemms == 1
    descriptions = [(torch_npu.get_storage_size(y), int(torch_npu.get_npu_format(y))) for y in (x, result)]
    assert descriptions == [(x.numel(), 0), (result.numel(), 2)]


@pytest.mark.parametrize(
    "function",
    [lambda x, w, b: F.linear(x, w, b).relu(), lambda x, w, b: (x.mT @ x) * 2],
    ids=["linear", "batched"],
)
def test_a_product_and_its_epilogue_run_as_one_cube_kernel(function, cann_9_1):
    tensors = [torch.randint(-4, 5, shape).half() for shape in ((2, 70, 48), (40, 48), (40,))]
    operands = [tensor.npu() for tensor in tensors]
    with npufuse.fusion(min_numel=0, cube=True) as report:
        result = function(*operands)
    assert torch.equal(result.cpu(), function(*tensors))
    assert (report.launches, report.gemms) == (1, 0)


def test_a_miscompiled_cube_kernel_is_set_aside(cann, cann_9_1, empty_cache, vendor, caplog):
    x = torch.randint(-4, 5, (48, 48)).half()
    there = x.npu()
    cann.set(miscompile=r"\bAbs\(", miscompile_as="Relu(")
    with caplog.at_level("INFO", "npufuse"), npufuse.fusion(min_numel=0, cube=True):
        result = torch.mm(there, there).abs()
    assert torch.equal(result.cpu(), (x @ x).abs())
    assert "_cube failed its known-answer test" in caplog.text


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("matmul_backward", lambda x: aten.matmul_backward(x[None], x, x[None], [True, True])),
        ("native_dropout", F.dropout),
        ("bmm.dtype", lambda x: torch.bmm(x[None], x[None], torch.float32)),
        ("scaled_dot_product_attention", lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)),
    ],
)
def test_the_vendors_op_runs_whole_after_its_input(name, function):
    x = torch.randn(32, 32).half().npu()
    with torch.inference_mode(), npufuse.fusion(min_numel=0) as report:
        function(x * 2)
        assert report.launches == 1
    assert [op.removeprefix("aten.").removesuffix(".default") for op, _ in report.fallbacks] == [name]


@pytest.mark.parametrize("function", [torch.bmm, torch.matmul, torch.mul])
def test_an_nz_operand_is_left_to_torch_npu(function):
    x, weight = torch.randn(2, 32, 32).half().npu(), in_nz(2, 32, 32)
    with npufuse.fusion(min_numel=0) as report:
        function(x, weight)
    assert [reason for _, reason in report.fallbacks] == [Refusal.PRIVATE_FORMAT]


@pytest.mark.parametrize("shape", [(6, 40), (2, 3, 4, 10), (2, 3, 2, 2, 10)], ids=["ND", "NCHW", "NCDHW"])
def test_base_formats_are_fused(shape):
    x = torch.randn(shape)
    result, report = fused(lambda x: x * 2 + 1, x)
    assert torch.equal(result.cpu(), x * 2 + 1) and report.launches == 1
    assert torch_npu.get_npu_format(result) == torch_npu.get_npu_format(x.npu() * 2)


LAYOUTS = {
    "add": lambda x: x + 1,
    "compare": lambda x: x > 0,
    "gelu": F.gelu,
    "clone": torch.clone,
    "cast": lambda x: x.half(),
    "npu cast": lambda x: torch.ops.npu._npu_dtype_cast(x, torch.half),
    "npu cast to the same": lambda x: torch.ops.npu._npu_dtype_cast(x, x.dtype),
    "zeros_like": torch.zeros_like,
    "masked_fill": lambda x: x.masked_fill(x > 0, 1),
    "foreach": lambda x: torch._foreach_neg([x])[0],
    "cat": lambda x: torch.cat([x, x]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_results_have_the_strides_that_torch_npu_gives(name):
    """Most of the NPU's ops return contiguous results, where the CPU's follow their inputs."""
    x = torch.randn(6, 8, 16).npu().transpose(0, 1)
    with npufuse.fusion(min_numel=0) as report:
        strides = LAYOUTS[name](x).stride()  # The result dies, so no kernel is built.
    assert strides == LAYOUTS[name](x).stride() and report.ops_eager == 0
