"""A cube kernel does to memory what its product and then its epilogue would, on the strict simulator."""

import functools
import math

import pytest
import torch
from backends.kernels import Builder

from npufuse.backends.ascend.cube import program as cube
from npufuse.backends.ascend.cube.limits import LIMITS
from npufuse.backends.ascend.simulator.runtime import SimulatedRuntime, collect_counts
from npufuse.backends.interpreter import DTYPES, interpret
from npufuse.ir.stage import Vendor
from npufuse.ir.view import View
from npufuse.schedule import KernelCall
from npufuse.schedule import cube as pairing

HALF, BFLOAT = torch.float16, torch.bfloat16


def integers(*shape, dtype=HALF):
    """Sums of their products are exact in float, so every result has one right value."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(-4, 5, shape, generator=generator).to(dtype)


def matrix(*shape, dtype=HALF, transposed=False):
    return integers(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT if transposed else integers(*shape, dtype=dtype)


def view_of(tensor):
    offset = tensor.storage_offset() * tensor.element_size()
    return View(tensor.untyped_storage().data_ptr(), DTYPES[tensor.dtype], offset, tuple(tensor.shape), tensor.stride())


def operand(builder, tensor):
    steps = "".join({0: "0", 1: "1"}.get(stride, "s") for stride in tensor.stride())
    return builder.operand(DTYPES[tensor.dtype], steps)


def epilogue(tensors):
    """The last tensor becomes max(first, 0) * scalar + the others. It may be the first, which is updated in place."""
    builder = Builder("k" * tensors[0].dim())
    operands = {id(tensor): tensor for tensor in tensors}
    slots = {key: operand(builder, tensor) for key, tensor in operands.items()}
    first, *others = (builder.load(slots[id(tensor)]) for tensor in tensors[:-1])
    wide = builder.dtype(first)
    value = builder.op("mul", builder.op("max", first, builder.const(0)), builder.scalar(wide))
    for other in others:
        value = builder.op("add", value, builder.cast(other, wide))
    builder.store(slots[id(tensors[-1])], value)
    return builder.kernel(), list(operands.values())


def pair(factors, result, tensors, **options):
    kernel, operands = epilogue(tensors)
    product = Vendor(tuple(map(view_of, factors)), view_of(result), (1, 2) if len(factors) == 3 else ())
    return pairing.pair(product, KernelCall(kernel, tuple(map(view_of, operands)), (0,), ()), LIMITS, **options)


@functools.cache
def program(kernel, cores):
    return cube.CubeProgram(kernel, SimulatedRuntime(cores))


def check(factors, result, tensors, beta=1, alpha=1, cores=4, keep_product=True):
    """Runs the cube kernel, then undoes it and compares with the two steps. Returns the launch's counts."""
    call = pair(factors, result, tensors, keep_product=keep_product)
    written = [result, tensors[-1]]
    before = [tensor.clone() for tensor in written]
    launch = program(call.kernel, cores).bind(call.geometry)
    with collect_counts() as counts:
        scalars = [(0.5, beta, alpha)[slot] for slot in call.scalars]
        assert launch([view.buffer + view.offset for view in call.views], scalars) == 1
    actual = [tensor.clone() for tensor in written]
    for tensor, old in zip(written, before, strict=True):
        tensor.copy_(old)

    sums = factors[-2].float() @ factors[-1].float() * alpha
    result.copy_(sums + factors[0].float() * beta if len(factors) == 3 and beta else sums)
    interpret(*epilogue(tensors), [0.5])
    expected = [result if keep_product else before[0], tensors[-1]]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    return counts[0]


def blank(*shape, dtype=HALF):
    return torch.full(shape, math.nan, dtype=dtype)


def flat(result):
    """The operands of an epilogue whose axes the scheduler has collapsed into one."""
    return [result.view(-1), blank(result.numel(), dtype=result.dtype)]


SIZES = [(1, 1, 1), (1, 40, 300), (33, 1, 17), (2, 16, 1), (128, 128, 128), (129, 257, 130), (300, 131, 259)]


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
@pytest.mark.parametrize("left_transposed", [False, True])
@pytest.mark.parametrize("right_transposed", [False, True])
@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_any_tails_in_any_layout(m, n, k, left_transposed, right_transposed, dtype):
    left = matrix(m, k, dtype=dtype, transposed=left_transposed)
    right = matrix(k, n, dtype=dtype, transposed=right_transposed)
    result = blank(m, n, dtype=dtype)
    check([left, right], result, flat(result))


@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((1,), (3,)), ((3,), (1,)), ((1,), (1,)), ((2, 1), (1, 3)), ((2, 3), (2, 3))]
)
def test_batches_shared_or_not(left, right):
    result = blank(*torch.broadcast_shapes(left, right), 130, 20)
    check([matrix(*left, 130, 35), matrix(*right, 35, 20, transposed=True)], result, flat(result))


def test_factors_may_be_slices_of_wider_matrices():
    result = blank(20, 30)
    check([matrix(20, 65535)[:, 5:45], matrix(50, 77)[3:43, 1:31]], result, flat(result))


@pytest.mark.parametrize("shape", [(150,), (140, 1), (140, 150), (1,)])
@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0.5, -3), (0, 2)])
@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_an_addend_is_added_before_the_one_rounding(shape, beta, alpha, dtype):
    addend = integers(*shape, dtype=dtype) / 8 if beta else blank(*shape, dtype=dtype)
    result = blank(140, 150, dtype=dtype)
    factors = [addend, matrix(140, 200, dtype=dtype) * 8, matrix(200, 150, dtype=dtype, transposed=True)]
    check(factors, result, flat(result), beta, alpha)


def test_a_product_too_large_for_half_is_scaled_first():
    big, result = torch.full((2, 2), 300.0, dtype=HALF), blank(2, 2)
    check([integers(2), big, big], result, flat(result), beta=0, alpha=1 / 64)
    assert result.isfinite().all()


def test_the_addend_may_be_the_result():
    result = integers(140, 150)
    check([result, matrix(140, 20), matrix(20, 150)], result, flat(result))


def test_the_epilogue_may_replace_the_product():
    result = blank(140, 150)
    check([matrix(140, 20), matrix(20, 150)], result, [result, result])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bool])
def test_the_epilogue_broadcasts_along_every_axis_and_takes_any_type(dtype):
    shape = (3, 140, 150)
    result = blank(*shape)
    others = [integers(*each, dtype=dtype).expand(shape) for each in [(150,), (140, 1), (3, 1, 1), (3, 1, 150), shape]]
    output = torch.ones(3, 140, 200, dtype=dtype)[..., 7:157]
    check([matrix(3, 140, 20), matrix(3, 20, 150)], result, [result, *others, output])


def test_a_mask_shared_by_the_heads_splits_the_batch():
    result, shape = blank(6, 20, 30), (2, 60, 30)
    tensors = [result.view(shape), integers(2, 1, 30).expand(shape), blank(*shape)]
    check([matrix(6, 20, 8), matrix(6, 8, 30, transposed=True)], result, tensors)


@pytest.mark.parametrize("transposed", [False, True])
def test_an_operand_shared_by_stacked_matrices_splits_the_rows(transposed):
    result, shape = blank(390, 30), (3, 3900)
    tensors = [result.view(shape), integers(3900).expand(shape), blank(*shape)]
    check([matrix(390, 8, transposed=transposed), matrix(8, 30)], result, tensors)


def test_the_largest_epilogue_fits_on_chip():
    result = blank(140, 150)
    others = [integers(140, 150, dtype=torch.float32) + index for index in range(15)]
    check([integers(150), matrix(140, 20), matrix(20, 150)], result, [result, *others, blank(140, 150)])


def test_one_block_takes_more_tiles_than_a_flag_can_count():
    result = blank(40, 3, 5)
    assert len(check([matrix(40, 3, 4), matrix(40, 4, 5)], result, flat(result), cores=2).work) == 1


def test_counts():
    result = blank(640, 1024)
    counts = check([matrix(640, 256), matrix(256, 1024)], result, flat(result), cores=40, keep_product=False)
    assert counts.bytes_written == 2 * result.nbytes  # The workspace, and the epilogue's result.
    assert len(counts.work) == 20
    assert len(set(counts.work)) == 1
    assert counts.scalar_accesses == 0


def test_sizes_and_addresses_are_not_part_of_the_kernel():
    results = [blank(m, n) for m, n in [(5, 7), (300, 200)]]
    first, second = (pair([matrix(len(r), 9), matrix(9, r.shape[1])], r, flat(r)).kernel for r in results)
    assert first == second
    assert "__mix__(1, 2)" in cube.render(first)


def refused_pairs():
    left, right, result, output = matrix(8, 8), matrix(8, 8), blank(8, 8), blank(8, 8)
    wide = blank(8, 8, dtype=torch.float32)
    yield "float32", [left.float(), right.float()], wide, flat(wide)
    yield "no dense axis", [matrix(8, 16)[:, ::2], right], result, flat(result)
    yield "expanded rows", [matrix(1, 8).expand(8, 8), right], result, flat(result)
    yield "rows too far apart", [matrix(8, 65536)[:, :8], right], result, flat(result)
    yield "the product is not read", [left, right], result, [left, output]
    yield "part of the product", [left, right], result, [result[:4], output[:4]]
    yield "the product broadcast", [left, right], result, [result.expand(2, 8, 8), blank(2, 8, 8)]
    yield "the product transposed", [left, right], result, [result.T, output]
    yield "the product read two ways", [left, right], result, [result, result[0].expand(8, 8), output]
    yield "a factor overwritten", [left, right], result, [result, left]
    yield "the addend overwritten", [output[0], left, right], result, [result, output]
    yield "overlapping rows", [left, right], result, [result, integers(15).unfold(0, 8, 1), output]
    split = [result.view(2, 4, 8), integers(4, 8).expand(2, 4, 8), output.view(2, 4, 8)]
    yield "rows split into short runs", [left, right], result, split
    split = [result.view(8, 2, 4), integers(4).expand(8, 2, 4), output.view(8, 2, 4)]
    yield "columns split", [left, right], result, split


@pytest.mark.parametrize("case", list(refused_pairs()), ids=lambda case: case[0])
def test_a_pair_that_does_not_qualify(case):
    assert pair(*case[1:]) is None


def test_a_reduction_is_no_epilogue():
    result, sums = blank(8, 8), blank(8, 1).expand(8, 8)
    builder = Builder("kr")
    builder.store(operand(builder, sums), builder.op("reduce_sum", builder.load(operand(builder, result))))
    product = Vendor((view_of(matrix(8, 8)), view_of(matrix(8, 8))), view_of(result), ())
    assert pairing.pair(product, KernelCall(builder.kernel(), (view_of(sums), view_of(result)), (), ()), LIMITS) is None
