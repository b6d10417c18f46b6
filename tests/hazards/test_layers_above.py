"""Torch switches autocast, autograd and functorch off while a mode's handler runs. Kernels need them back."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hazards.harness import Log, as_eager, outcome, pending, sample
from torch import nn

GRAD_MODES = pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])


def autocast():
    return torch.autocast("cpu", torch.bfloat16)


def after_linear(make):
    def program(x):
        return nn.Sequential(nn.Linear(8, 8), make()).eval()(x)

    return program


UNDER_AUTOCAST = {
    "einsum": lambda x: torch.einsum("abi,ij->abj", x, sample(8, 8)),
    "einsum of mixed dtypes": lambda x: torch.einsum("abi,ij->abj", x.bfloat16(), sample(8, 8)),
    "tensordot": lambda x: torch.tensordot(x, sample(8, 8), 1),
    "lstm": lambda x: nn.LSTM(8, 8)(x),
    "gru": after_linear(lambda: nn.GRU(8, 8)),
    "encoder": after_linear(lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)),
    "bilinear": lambda x: F.bilinear(x, x, sample(3, 8, 8)),
    "affine_grid": lambda x: F.affine_grid(x[:, :2, :3], [2, 1, 4, 4], align_corners=False),
    "matrix_exp": lambda x: torch.linalg.matrix_exp(x[0, :, :3] / 16),
    "linalg.pinv": lambda x: torch.linalg.pinv(x),
    "pinverse stays in float32": lambda x: torch.pinverse(x),
    "cdist stays in float32": lambda x: torch.cdist(x / 3, x / 7, compute_mode="use_mm_for_euclid_dist"),
}


@GRAD_MODES
@pytest.mark.parametrize("program", UNDER_AUTOCAST.values(), ids=UNDER_AUTOCAST)
@as_eager
def test_op_under_autocast(program, grad_mode):
    x = pending(2, 3, 8)
    with grad_mode(), autocast():
        return outcome(lambda: program(x)), x


@as_eager
def test_another_modes_handler_still_runs_without_autocast():
    x = pending(8, 8)
    with torch.inference_mode(), autocast(), Log():
        return torch.einsum("ij,jk", x, x), project(x, x)


@torch.library.custom_op("npufuse_tests::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


@torch.library.custom_op("npufuse_tests::precise", mutates_args=())
def precise(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


@torch.library.custom_op("npufuse_tests::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return torch.vmap(lambda row: row - row.amax())(x)


@torch.library.custom_op("npufuse_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


precise.register_autocast("cpu", torch.float32)
centre.register_vmap(lambda _, axes, x: (centre(x.flatten(0, 1)).view(x.shape), axes[0]))
library = torch.library.Library("npufuse_tests", "FRAGMENT")
library.define("triple(Tensor x) -> Tensor")
library.impl("triple", lambda x: x * 3, "CPU")
library.define("centred(Tensor x) -> Tensor")
library.impl("centred", torch.vmap(lambda row: row - row.amax()), "CompositeImplicitAutograd")
library.define("halve_(Tensor(a!) x) -> ()")
library.impl("halve_", lambda x: x.div_(2).shape and None, "CPU")


@pytest.mark.parametrize("grad_mode", [contextlib.nullcontext, torch.inference_mode])
@as_eager
def test_custom_op_under_autocast(grad_mode):
    x, weight = pending(8, 8), sample(8, 8)
    with grad_mode(), autocast():
        return project(x, weight), project(x @ weight, weight), precise(x @ weight, weight)


@GRAD_MODES
@as_eager
def test_vmap_inside_a_composite_library_op(grad_mode):
    with grad_mode():
        return torch.ops.npufuse_tests.centred(pending(4, 8))


@as_eager
def test_vmap_inside_and_around_a_custom_op():
    return centre(pending(4, 8)), torch.vmap(centre)(pending(2, 4, 8))


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
@as_eager
def test_autograd_follows_the_body_of_an_op_without_a_formula():
    weight = sample().requires_grad_()
    (torch.ops.npufuse_tests.triple(weight * 2) + weight).sum().backward()
    return weight.grad


@pytest.mark.skipif(torch.__version__ < "2.13", reason="See docs/limits.md")
@as_eager
def test_library_op_bumps_the_version_as_often_as_in_eager():
    x, y = pending(), pending()
    double_(x)
    torch.ops.npufuse_tests.halve_(y)
    return x, y, x._version, y._version
