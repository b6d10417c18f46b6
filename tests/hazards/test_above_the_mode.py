"""Composite kernels run before a mode is asked. Some touch memory directly, and some take other branches under one."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from hazards.harness import SIZE, as_eager, block, outcome, pending, sample, whole
from torch import nn, tensor_split
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.quasirandom import SobolEngine
from torch.utils.flop_counter import FlopCounterMode

import npufuse
from npufuse import Flush

aten = torch.ops.aten
peek = torch._C.TensorBase.tolist  # As native code reads a tensor: past the guards and the mode.


def packed():
    return PackedSequence(pending(6, 4), whole(3, 2, 1))


def fbgemm_linear(x):
    weight, offsets, scale, zero = torch.fbgemm_linear_quantize_weight(x)
    matrix = torch.fbgemm_pack_quantized_matrix(weight.clone())
    return torch.fbgemm_linear_int8_weight(x * 2, weight, matrix, offsets + 0, scale, zero, pending(len(x)))


DIRECT = {
    "Sobol": lambda: SobolEngine(3000).draw(3),
    "scrambled Sobol": lambda: SobolEngine(9, scramble=True, seed=1).fast_forward(5).draw(3),
    "tensor_split": lambda: torch.tensor_split(sample(), whole(*range(5000)))[:3],
    "tensor_split imported before the block": lambda: tensor_split(sample(), whole(2, 7)),
    "tensor_split method": lambda: sample().tensor_split(tensor_indices_or_sections=whole(2, 7)),
    "tensor_split packet": lambda: aten.tensor_split(sample(), whole(2, 7)),
    "tensor_split overload": lambda: aten.tensor_split.tensor_indices_or_sections(sample(), whole(2, 7)),
    "pad_packed_sequence": lambda: pad_packed_sequence(packed()),
    "packed LSTM": lambda: nn.LSTM(4, 4)(packed())[1],
    "packed GRU": lambda: nn.GRU(4, 4)(packed())[1],
    "packed RNN": lambda: [nn.RNN(4, 4, nonlinearity=kind)(packed())[1] for kind in ("tanh", "relu")],
    "ctc_loss": lambda: F.ctc_loss(pending(5, 2, 4) / 9, whole(1, 2, 3), whole(5, 4).int(), whole(2, 1)),
    "sparse sizes": lambda: torch.sparse_coo_tensor(whole(1, 4)[None], pending(2), check_invariants=True).to_dense(),
    "shape from a tensor": lambda: torch._reshape_from_tensor(sample(), whole(-1, 12)),
    "choose_qparams_optimized": lambda: torch.choose_qparams_optimized(pending(), len(sample()), 20, 0.16, 8),
    "rowwise_prune": lambda: torch._rowwise_prune(pending(8, 4), pending(8) > 0, torch.int32),
    "saturate": lambda: aten._saturate_weight_to_fp16(pending(8, 4) * 9000),
    "fbgemm": lambda: outcome(lambda: fbgemm_linear(pending(8, 4))),
    "nested view": lambda: torch._nested_view_from_buffer(
        sample(), whole(2, 3)[:, None], whole(1, 1)[:, None], whole(0, 2)
    ).unbind(),
}


@pytest.mark.filterwarnings("ignore:.*(deprecated|prototype)")
@pytest.mark.parametrize("grad_mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("program", DIRECT.values(), ids=DIRECT)
@as_eager
def test_composite_that_touches_memory(program, grad_mode):
    with grad_mode():
        return program(), pending()


def test_integer_readers_are_unchanged_under_another_mode():
    with block():
        pending()
    x = sample(9).requires_grad_()
    with FlopCounterMode(display=False):
        tensor_split(x, torch.tensor([2, 7]))[1].sum().backward()
    assert x.grad.tolist() == [0, 0, 1, 1, 1, 1, 1, 0, 0]


def test_short_integer_results_stay_pending():
    with block() as report:
        result = whole(1, 2, 3)[1:] * 2
    assert (result.tolist(), set(report.flushes)) == ([4, 6], {Flush.BLOCK})


class Extension:
    """Registers kernels from a file that is not Python's, and so stands for `m.def("f", fn)` in C++."""

    names = {"torch": torch}  # noqa: RUF012
    exec(compile("library = torch.library.Library('npufuse_native', 'DEF')", "extension.cpp", "exec"), names)
    library = names["library"]
    library.define("total(Tensor x) -> float")
    library.impl("total", lambda x: sum(peek(x)) + sum(peek(x * 2)), "CompositeImplicitAutograd")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: Twice.apply(x), "Autograd")


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return torch.tensor(peek(x)) * 2

    @staticmethod
    def backward(_, gradient):
        return torch.tensor(peek(gradient * 2))


@pytest.mark.parametrize("grad_mode", [contextlib.nullcontext, torch.inference_mode])
@as_eager
def test_extension_with_no_dispatch_key(grad_mode):
    with grad_mode():
        return torch.ops.npufuse_native.total(pending()), torch.ops.npufuse_native.total.default(pending())


@pytest.mark.parametrize("around_forward", [contextlib.nullcontext, npufuse.eager])
@as_eager
def test_extension_with_a_backward_pass_of_its_own(around_forward):
    weight = sample().requires_grad_()
    with around_forward():
        result = torch.ops.npufuse_native.twice(weight * 2)
    (result * pending()).sum().backward()
    return weight.grad


def test_library_op_composed_in_python_still_fuses():
    with torch.library._scoped_library("npufuse_composed", "DEF") as library:
        library.define("affine(Tensor x) -> Tensor")
        library.impl("affine", lambda x: x * 2 + 1, "CompositeImplicitAutograd")
        x = sample()
        with block() as report:
            result = torch.ops.npufuse_composed.affine(x)
    assert torch.equal(result, x * 2 + 1) and report.ops_fused == 2


BRANCHES = {
    "max_pool1d": lambda x: F.max_pool1d(x.view(2, 6, 3).transpose(1, 2), 2).view(2, -1),
    "svdvals": lambda x: [torch.linalg.svdvals(x), torch.linalg.cond(x), torch.linalg.matrix_rank(x)],
    "eigenvalues": lambda x: [torch.linalg.eigvalsh(x), torch.linalg.eigvals(x)],
    "norms": lambda x: [torch.linalg.norm(x, 2), torch.linalg.matrix_norm(x, ord="nuc"), torch.norm(x, "nuc")],
    "quantile's check": lambda x: [outcome(lambda: x.quantile(torch.tensor(2.0))), torch.nanquantile(x, 0.3)],
}


@pytest.mark.parametrize("program", BRANCHES.values(), ids=BRANCHES)
@as_eager
def test_branch_is_eagers(program):
    return [each.tolist() if torch.is_tensor(each) else each for each in program(pending(6, 6))]


def test_vector_norm_still_fuses():
    x = sample(SIZE // 12, 12)
    with block() as report:
        result = torch.linalg.norm(x * 2, 2, dim=1)
    torch.testing.assert_close(result, torch.linalg.norm(x * 2, 2, dim=1))
    assert not report.ops_eager


class Tagged(torch.Tensor):
    pass


class Noted(torch.Tensor):
    def __new__(cls, data, note):
        return super().__new__(cls, data)


@as_eager
def test_subclass_constructor():
    x = pending()
    made = [Tagged(x), Tagged([x[0], 2.0]), Tagged(3, 2).zero_(), Tagged(), Noted(x, "a note"), torch.Tensor(x)]
    return [(type(each).__name__, each.tolist()) for each in made]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(8, 8)

    def forward(self, x):
        return self.cell(x)


def guarded_functions(x):
    return F.max_pool1d(x * 2, 2) + torch.tensor_split(x, 2, 1)[0] + torch.linalg.norm(x) + aten.neg(x).sum()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@as_eager
def test_guarded_functions_can_be_scripted():
    def pool(x):
        return torch.max_pool1d(x, [2]) + torch.linalg.svdvals(x)[0]

    return torch.jit.script(pool)(pending(4, 8)), torch.jit.script(Recurrent())(pending(2, 1, 8))


@as_eager
def test_guarded_functions_can_be_compiled():
    try:
        return torch.compile(guarded_functions, backend="eager", fullgraph=True)(pending(4, 8))
    finally:
        torch.compiler.reset()


WARNERS = {
    "guard": lambda x: float(x.requires_grad_()[0]),
    "unfused op": lambda x: torch.cumsum(x, 0, out=torch.empty(3)),
    "refused op": lambda x: x[:1].var(),
}


@pytest.mark.parametrize("warn", WARNERS.values(), ids=WARNERS)
@as_eager
def test_warning_names_the_programs_line(warn):
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True, action="default") as caught:
            for _ in range(2):
                warn(pending())
    finally:
        torch.set_warn_always(False)
    assert [each.filename for each in caught] == [__file__]
    return [(each.filename, each.lineno) for each in caught], pending()


@as_eager
def test_same_warning_from_two_lines_is_shown_twice():
    with warnings.catch_warnings(record=True, action="default") as caught:
        torch.cumsum(pending(), 0, out=torch.empty(3))
        torch.cumsum(pending(), 0, out=torch.empty(3))
    assert len(caught) == 2
    return [each.lineno for each in caught]
