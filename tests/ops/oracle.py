"""Judges fused results: against eager, and where the two differ, by who is nearer to the float64 result."""

import math
from functools import cache

import torch
from torch.utils._pytree import tree_flatten, tree_map

import npufuse

SLACK_ULP = 4


class FurtherThanEager(AssertionError):
    """Values differ from eager's, and float64 does not side with them."""


def fused(backend="auto", **options):
    return npufuse.fusion(backend=backend, min_numel=0, poison=True, **options)


def leaves(tree):
    return tree_flatten(tree)[0]


def widened(tree):
    """The arguments of the same call in float64."""
    copies = {}

    def widen(leaf):
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
            return copies.setdefault(id(leaf), leaf.detach().double().requires_grad_(leaf.requires_grad))
        return torch.float64 if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf

    return tree_map(widen, tree)


def ulp(value, dtype):
    """The spacing of `dtype` at each float64 value."""
    info = torch.finfo(dtype)
    return torch.exp2(torch.frexp(value.abs().clamp(info.tiny, info.max)).exponent.double() - 1) * info.eps


def same(first, second):
    return (first == second) | (first.isnan() & second.isnan())


def same_bits(first, second):
    """Like `same`, but zeros must have one sign."""
    return same(first, second) & (first.isnan() | (first.signbit() == second.signbit()))


def distance(value, exact):
    """From the float64 result. An overflow is as far as the next number would be, and a stray NaN infinitely far."""
    beyond = torch.finfo(value.dtype).max * (1 + torch.finfo(value.dtype).eps / 2)
    gap = (value.double().clamp(-beyond, beyond) - exact.clamp(-beyond, beyond)).abs()
    return gap.nan_to_num(math.inf, math.inf).masked_fill(same(value.double(), exact), 0)


def excess(ours, eager, exact):
    """How much further from `exact` our worst element is than eager's worst, in ulp, along the last axis.

    Where terms cancel, either side can be lucky at one element. So a row is judged whole, at its largest value's ulp.
    """
    our_worst = distance(ours, exact).masked_fill(same(ours, eager), 0).amax(-1)
    their_worst = distance(eager, exact).nan_to_num(0, 0).amax(-1)
    return (our_worst - their_worst) / ulp(exact.nan_to_num(0, 0, 0).abs().amax(-1), ours.dtype)


def is_close(ours, eager):
    """Each element by `torch.testing.assert_close`'s default tolerance."""
    rtol, atol = torch.testing._comparison.default_tolerances(ours, eager)
    return torch.isclose(ours, eager, rtol, atol, equal_nan=True)


def layout(tensor):
    strides = tensor.stride() if tensor.layout is torch.strided and tensor.numel() else ()
    moving = [stride for size, stride in zip(tensor.shape, strides, strict=False) if size > 1]
    return tensor.dtype, tuple(tensor.shape), tensor.layout, moving, tensor.requires_grad


def assert_as_eager(ours, eager, in_float64, *, values=True, agree=is_close, excuse="whole"):
    """Compares nested results.

    in_float64: gives the float64 results. It is called only if some elements do not `agree` with eager's.
    excuse: whether their distance from those is then judged for the "whole" tensor or for "each" element, or None.
    """
    (mine, my_structure), (theirs, their_structure) = tree_flatten(ours), tree_flatten(eager)
    assert my_structure == their_structure, f"got {ours!r}, but eager gives {eager!r}"
    exact_leaves = cache(lambda: leaves(in_float64()))
    for index, (left, right) in enumerate(zip(mine, theirs, strict=True)):
        assert type(left) is type(right), f"item {index} is {left!r}, but eager gives {right!r}"
        if not isinstance(right, torch.Tensor):
            assert left == right or (left != left and right != right), f"item {index} is {left!r}, not {right!r}"
            continue
        assert layout(left) == layout(right), f"item {index} is {layout(left)}, but eager gives {layout(right)}"
        left, right = _flat(left), _flat(right)
        if not values or left.is_meta or (agree is is_close and torch.equal(left, right)):
            continue
        apart = ~agree(left, right) if left.is_floating_point() else left != right
        if apart.any():
            note = ""
            if excuse and left.is_floating_point():
                sides = left, right, _flat(exact_leaves()[index]).double()
                further = excess(*sides) if excuse == "whole" else excess(*(side[:, None] for side in sides))
                apart &= ~(further <= SLACK_ULP)
                note = f" and float64 {sides[2][apart][:4].tolist()}: {further.max():.1f} ulp further"
            if apart.any():
                raise FurtherThanEager(
                    f"item {index} at {apart.nonzero()[:4, 0].tolist()} has {left[apart][:4].tolist()}"
                    f" where eager has {right[apart][:4].tolist()}{note}"
                )


def _flat(tensor):
    tensor = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
