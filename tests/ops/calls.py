"""Makes calls of any declared op from its schema, so that a new op is tested without a new test."""

import math
import random
import re
from functools import cache
from typing import NamedTuple

import torch
from hypothesis import strategies as st
from ops import fitting
from ops.oracle import fused, widened
from ops.trial import Inputs
from torch.utils._pytree import tree_map_only

import npufuse.ops  # noqa: F401  # Importing it declares the ops.
from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.lowering import registry
from npufuse.torch_private import name_of, parameters_of

DTYPES = list(TORCH_DTYPES.values())
FORMS = [form for form in registry.forms() if form.op.namespace != "npufuse_tests"]  # Other tests declare those.
DECLARATIONS = list(dict.fromkeys(form.declaration for form in FORMS))
EAGER_RAISES = "eager raises"
LAYOUTS = ("contiguous", "permuted", "channels-last", "padded", "stepped", "expanded", "broadcast", "0-dim")

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan]
_OPTIONS = {
    "approximate": ["none", "tanh"],
    "rounding_mode": ["floor", "trunc", None],
    "memory_format": [None, torch.preserve_format, torch.contiguous_format],
    "correction": [None, 0, 1],
    "ord": [2, 1, 0, math.inf, -math.inf, 3.0, -1.5],
    "eps": [1e-5, 0.125],
    "decimals": [1, -1, 0, 3],
    "n": [1, 0],
    "momentum": [0.1, 1.0],
    "reduction": [1, 0, 2],
    "half_to_float": [False],
    "output_mask": [[True, True, True], [True, False, False], [False, True, True]],
}


def extremes(dtype):
    """The values at which arithmetic and casts go wrong."""
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        numbers = [0, 1, -1, 2, -3, 7, 8, 31, 32, 64, 100, 2049, 2**24 + 1, info.min, info.min + 1, info.max]
        return torch.tensor(numbers).to(dtype)
    info = torch.finfo(dtype)
    sizes = [info.tiny * info.eps, info.tiny, 1e-6, 0.1, 0.5, 1.5, 2.5, 3, 6, 20, 89, 300, info.max**0.5 * 2, info.max]
    return torch.tensor(SPECIAL + sizes + [-size for size in sizes], dtype=torch.float64).to(dtype)


def lay_out(values, layout, rng):
    """A tensor of the shape of `values`, or of one that broadcasts to it, with elements taken from `values`."""
    rank = values.dim()
    if layout == "0-dim" or not rank:
        return values.flatten()[0].clone() if values.numel() else values.new_ones(())
    if layout in ("expanded", "broadcast"):
        part = values[tuple(slice(rng.choice([1, None])) for _ in range(rank))].clone()
        return part.expand(values.shape) if layout == "expanded" else part.squeeze(0)
    order = rng.sample(range(rank), rank) if layout == "permuted" else list(range(rank))
    if layout == "channels-last" and rank > 2:
        order = [0, *range(2, rank), 1]
    step, margin = 1 + (layout == "stepped"), 3 * (layout == "padded")
    room = values.new_ones([values.shape[axis] * step + margin for axis in order])
    window = room[tuple(slice(margin // 2, margin // 2 + values.shape[axis] * step, step) for axis in order)]
    return window.permute([order.index(axis) for axis in range(rank)]).copy_(values)


class Scene:
    """The tensors and numbers that a batch of calls share, which lets one kernel serve many of them."""

    def __init__(self, shape, dtypes, layouts=("contiguous",), numbers=(2, 3, 5), seed=0, special=False):
        self.shape, self.dtypes, self.layouts, self.numbers = tuple(shape), dtypes, layouts, numbers
        self.rng, self.generator, self.special = random.Random(seed), torch.Generator().manual_seed(seed), special
        self._tensors = {}

    def values(self, shape, dtype):
        """Small multiples of a quarter, on which eager's own inner roundings do little harm."""
        whole = torch.randint(-12, 13, shape, generator=self.generator)
        if not dtype.is_floating_point:
            return whole > 0 if dtype is torch.bool else whole.to(dtype)
        special = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), shape, generator=self.generator)]
        return torch.where(torch.rand(shape, generator=self.generator) < 0.2 * self.special, special, whole / 4).to(
            dtype
        )

    def tensor(self, position, shape=None, dtype=None):
        """Operand number `position`. If a `shape` is asked for, it has exactly that one."""
        key = position, shape, dtype
        if key not in self._tensors:
            values = self.values(self.shape if shape is None else shape, dtype or self.dtype(position))
            tensor = lay_out(values, self.layouts[position % len(self.layouts)], self.rng)
            self._tensors[key] = tensor if shape is None else tensor.expand(shape)
        return self._tensors[key]

    def laid_out(self, position, values):
        """Some of `values`, in a tensor of their shape that has the layout of operand number `position`."""
        return lay_out(values, self.layouts[position % len(self.layouts)], self.rng).expand(values.shape)

    def dtype(self, position):
        return self.dtypes[position % len(self.dtypes)]

    def number(self, position):
        return self.numbers[position % len(self.numbers)]


def _related(name, scene, rng):
    """The arguments that must fit the shape of the first operand, by name. Each is made when it is asked for."""
    shape, rank = scene.shape, len(scene.shape)
    axis, count = rng.randrange(max(rank, 1)), rng.randint(1, max(rank, 1))
    axes = rng.sample(range(rank), min(count, rank))
    before, size, after = shape[:axis], math.prod(shape[axis : axis + 1]), shape[axis + 1 :]

    def shaped(position, *sizes):
        return lambda: scene.tensor(position, sizes)

    def positive(position, *sizes):
        return lambda: (scene.tensor(position, sizes).double().abs() + 1).to(scene.dtype(position))

    given = {"size": lambda: shape, "input_sizes": lambda: shape, "input_dtype": lambda: scene.dtype(0)}
    given |= {"dim": lambda: axis - rank * rng.randrange(2), "dims": lambda: axes}
    given |= {"tensors": lambda: [scene.tensor(position, shape) for position in range(3)]}
    given |= {"pad": lambda: rng.choice([[2, 3, 0, 1], [-1, 2, 0, -1], [0, -1, 0, 0], [0] * 4])[: 2 * min(count, 2)]}
    if "layer_norm" in name:
        rows, normalised = shape[:-count] + (1,) * count, shape[-count:]
        given |= {"normalized_shape": lambda: normalised, "weight": shaped(2, *normalised)}
        given |= {"bias": shaped(3, *normalised), "mean": lambda: scene.values(rows, scene.dtype(2))}
        given |= {"rstd": lambda: scene.values(rows, scene.dtype(2))}
    elif "batch_norm" in name:
        channels = shape[1:2]
        given |= {key: shaped(at, *channels) for at, key in enumerate(("weight", "bias", "sum_dy", "sum_dy_xmu"), 2)}
        given |= dict.fromkeys(("running_mean", "save_mean", "running_var", "save_invstd"), positive(6, *channels))
        given |= dict.fromkeys(("mean", "invstd"), positive(7, *(2,) * ("gather" in name), *channels))
        given |= {"counts": positive(8, 2), "count": lambda: torch.tensor([3, 4], dtype=torch.int32)}
    elif name.endswith(("mm", "matmul")):
        batch, (rows, inner) = shape[:1] * (name in ("bmm", "matmul")), (1, 1, *shape)[-2:]
        left, right = shaped(0, *batch, rows, inner), shaped(1, *batch, inner, 5)
        given |= {"self": shaped(2, rows, 5) if name == "addmm" else left, "mat1": left, "mat2": right, "other": right}
    elif name == "slice_backward":
        step = rng.randint(1, 2)
        given |= {"start": lambda: 1, "end": lambda: 2**63 - 1, "step": lambda: step}
        given |= {"grad_output": shaped(0, *before, len(range(1, size, step)), *after)}
    elif name == "select_backward":
        given |= {"index": lambda: rng.randrange(-size, size + (not size)), "grad_output": shaped(0, *before, *after)}
    elif name == "mul_add":
        sizes = (1, 1, 1, *shape)[-3:]
        given |= {"a": shaped(0, *sizes), "b": shaped(1, *sizes), "c": shaped(2, sizes[0], 1, sizes[2])}
    elif name == "swiglu":
        given |= {"x": shaped(0, *before, 2 * size, *after)}
    elif name in ("fill", "masked_fill"):
        given |= {"value": shaped(1)}
    return given


class Call(NamedTuple):
    op: torch._ops.OpOverload
    arguments: dict

    def __call__(self):
        return self.op(**self.arguments)


def call_of(form, scene, seed=0):
    """A call of the overload, without its out= argument. `seed` chooses among its options."""
    rng, name = random.Random(seed), registry.functional_name(name_of(form.op))
    related, arguments, tensors, numbers = _related(name, scene, rng), {}, 0, 0
    fitted = fitting.arguments(name, form.declaration.op, scene, rng, seed)
    for position, (key, kind, _, is_optional, _, is_out, _) in enumerate(parameters_of(form.op)):
        is_number = "number" in kind
        if is_out:
            continue
        if key in fitted:
            arguments[key] = fitted[key]
            continue
        if key in _OPTIONS:
            value = _OPTIONS[key][seed % len(_OPTIONS[key])]
        elif key in related and not is_number:
            value = related["dims" if key == "dim" and "List" in kind else key]()
        elif key in ("condition", "mask"):
            value = scene.tensor(3, dtype=torch.bool)
        elif "Tensor" in kind:
            value, tensors = scene.tensor(tensors, None if form.declaration.is_pointwise else scene.shape), tensors + 1
        elif is_number or "float" in kind:
            if is_optional and seed % 2 and "Optional" not in kind:
                continue
            value, numbers = scene.number(numbers), numbers + 1
        elif kind == "bool":
            value = not seed % 2 or (key == "training" and "running_mean" not in arguments)
        elif key == "dtype":
            value = scene.dtype(1) if len(scene.dtypes) > 1 or not tensors else None
        else:
            assert is_optional, f"calls.py cannot make the argument {key} of {form.op}"
            continue
        # Eager's norms crash without a statistic, or without a weight whose gradient is wanted.
        may_be_none = kind.startswith("Optional") and not re.search(r"running_|save_|norm_backward", f"{key} {name}")
        is_left_out = may_be_none and seed > 1 and random.Random(seed + position).random() < 0.25
        arguments[key] = None if is_left_out else value
    return Call(form.op, arguments)


def targeted(form, scene, seed, out_dtype=None):
    """A call with a target of its own, if the form has one. None if eager rejects the functional call."""
    call = call_of(form, scene, seed)
    if form.target in call.arguments or not form.target:
        return copied(call, form.target)
    result = attempt(call_of(form._replace(op=form.declaration.op), scene, seed))
    if result is None:
        return None
    # Several of eager's reductions take any `out` for contiguous, and write beyond one that is not.
    layout = random.Random(seed).choice(LAYOUTS[:6]) if form.declaration.is_pointwise else "contiguous"
    out = lay_out(torch.ones(result.shape, dtype=out_dtype or result.dtype), layout, scene.rng)
    return Call(call.op, {**call.arguments, form.target: out})


def copied(call, *names):
    """The same call on copies of the named arguments, or of all of them."""
    chosen = {name: value for name, value in call.arguments.items() if name in names or not names}
    return Call(call.op, call.arguments | Inputs(chosen).copy()[0])


def attempt(call):
    """Eager's result, or None if it raises."""
    try:
        return call()
    except (RuntimeError, TypeError, ValueError, IndexError, OverflowError):
        return None


def _gelu(x, approximate):
    if approximate == "tanh":
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return x * torch.erfc(-x / math.sqrt(2)) / 2


def in_float64(call):
    """Eager's gelu cancels to nothing in the left tail even in float64, so there a formula that does not stands in."""
    call = widened(call)
    if "gelu" not in name_of(call.op):
        return call()
    x = call.arguments["self"].requires_grad_()
    y = _gelu(x, call.arguments["approximate"])
    grad = call.arguments.get("grad_output")
    return y.detach() if grad is None else grad * torch.autograd.grad(y.sum(), x)[0]


def plain_numbers(dtype):
    return (True, False) if dtype is torch.bool else (0.75, 1.5, 2.0) if dtype.is_floating_point else (3, 5, 2)


@cache
def refusals(form, backend, dtype):
    """Why a call with every tensor in this dtype is not fused. Its results are dropped, so nothing is compiled."""
    call = call_of(form, _small_scene(dtype), seed=1)
    with fused(backend) as report:
        result = attempt(tree_map_only(torch.Tensor, torch.clone, call) if form.target else call)
        reasons = {reason for _, reason in report.fallbacks} if result is not None else {EAGER_RAISES}
        del result
    return reasons


@cache
def _small_scene(dtype):
    return Scene((2, 3, 4), [dtype], numbers=plain_numbers(dtype))


def fused_forms(backend, dtype):
    return [form for form in FORMS if form.target is None and not refusals(form, backend, dtype)]


def declared_refusals(declaration, backend, dtype):
    """Those of the functional form, or none if the in-place form is fused: `copy_` is, though `copy` is not."""
    own = [form for form in FORMS if form.declaration is declaration and form.target in (None, "self")]
    return all(refusals(form, backend, dtype) for form in own) and refusals(own[0], backend, dtype)


def batch_of(forms, scene, seeds=(0, 1)):
    """The distinct calls that eager accepts."""
    distinct = {}
    for call in (call_of(form, scene, seed) for form in forms for seed in seeds):
        key = [id(value) if isinstance(value, torch.Tensor) else repr(value) for value in call.arguments.values()]
        distinct.setdefault((call.op, *key), call)
    return [call for call in distinct.values() if attempt(call) is not None]


seeds = st.integers(0, 2**20)
shapes = st.lists(st.sampled_from([3, 1, 2, 5, 17]), max_size=5).filter(lambda shape: math.prod(shape) < 3000)
layouts = st.tuples(*[st.sampled_from(LAYOUTS)] * 4)
