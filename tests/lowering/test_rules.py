"""Promotion, strides, scalars and errors of every overload, fuzzed against eager. Nothing here is compiled."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ops import calls
from ops.calls import Scene, attempt
from ops.interpreted import interpreted
from ops.oracle import fused
from ops.trial import Trial

from npufuse.backends.interpreter import TORCH_DTYPES
from npufuse.lowering import foreach, registry
from npufuse.torch_private import parameters_of

aten = torch.ops.aten

ORDINARY = [0, 1, -1, 2, 3, -2, 0.5, -0.5, 1.0, 0.0, -0.0, 2.0, 0.1, 2.5, -1.75]
AWKWARD = [True, False, 127, 128, 255, 256, -129, 70000, 1e5, 2**31, 2**24 + 1, 2**63 - 1, 1e39, math.inf, math.nan]


def random_scene(declaration, rng):
    own = [TORCH_DTYPES[dtype] for dtype in sorted(declaration.dtypes)]
    mixed = [rng.choice(rng.choice([own, calls.DTYPES])) for _ in range(3)]
    return Scene(
        shape=[rng.choice([1, 2, 3, 1, 2, 3, 5, 17]) for _ in range(rng.choice([0, 1, 2, 2, 3, 3, 4, 4, 5]))],
        dtypes=rng.choice([[rng.choice(own)], mixed]),
        layouts=rng.choices(calls.LAYOUTS, k=4),
        numbers=rng.choices(rng.choice([ORDINARY, ORDINARY + AWKWARD]), k=3),
        seed=rng.randrange(2**20),
    )


def random_trial(form, seed):
    """None if there is no call to make, or no CPU kernel to compare with."""
    rng = random.Random(f"{form.op} {seed}")
    call = calls.targeted(form, random_scene(form.declaration, rng), seed, rng.choice([None, rng.choice(calls.DTYPES)]))
    trial = call and Trial(call.op, ((), call.arguments))
    return None if not trial or "'CPU' backend" in str(trial.expected.get("error")) else trial


def check_all(trials):
    """Returns how many of the calls were fused."""
    count = 0
    with interpreted():
        for trial in filter(None, trials):
            try:
                count += not trial.check("auto").fallbacks
            except AssertionError as error:
                raise AssertionError(f"{trial.function} of {trial.inputs.arguments}") from error
    return count


@pytest.mark.parametrize("seed", range(3))
def test_every_overload_on_mixed_dtypes_layouts_and_numbers(seed):
    assert check_all(random_trial(form, seed) for form in calls.FORMS) > len(calls.FORMS) // 3


def foreach_trial(op, seed):
    rng = random.Random(f"{op} {seed}")
    dtypes = [torch.float32, rng.choice(calls.DTYPES if seed else [torch.bfloat16, torch.float16, torch.float64])]
    members = [Scene((3, 3), [dtype], rng.choices(calls.LAYOUTS[:5], k=3), seed=seed) for dtype in dtypes]
    numbers = rng.choices(ORDINARY + AWKWARD * seed, k=2)
    arguments = {}
    for position, each in enumerate(parameters_of(op)):
        choices = {"List[Tensor]": [scene.tensor(position) for scene in members], "List[number]": numbers}
        choices |= {"number": numbers[0], "Tensor": torch.tensor(1.5)}
        if each.type in choices:
            arguments[each.name] = choices[each.type]
    return Trial(op, ((), arguments))


@pytest.mark.parametrize("seed", range(2))
def test_every_foreach_overload(seed):
    ops = [op for op, _ in foreach.forms()]
    assert check_all(foreach_trial(op, seed) for op in ops) > len(ops) // 4


STRIDE_RULES = [
    *(aten.add.Tensor, aten.add.Scalar, aten.rsub.Tensor, aten.neg.default, aten.lt.Tensor, aten.where.self),
    *(aten.addcmul.default, aten.threshold_backward.default, aten.floor_divide.default, aten.pow.Scalar),
    *(aten.pow.Tensor_Scalar, aten.hardtanh.default, aten.clamp.Tensor, aten.masked_fill.Scalar, aten.clone.default),
    *(aten._to_copy.default, aten.zeros_like.default, aten.cat.default, aten.stack.default, aten.sum.dim_IntList),
    *(aten.constant_pad_nd.default, aten._softmax.default, aten.lerp.Scalar, aten.clamp_min.default),
]


@settings(max_examples=60)
@given(calls.shapes, st.lists(st.sampled_from(calls.DTYPES), min_size=1, max_size=3), calls.layouts, calls.seeds)
def test_result_dtypes_and_strides(shape, dtypes, layouts, seed):
    """Also along axes of size 1, where a stride can still decide a later op's memory format."""

    def described(call):
        result = attempt(call)
        return None if result is None else (call.op, result.dtype, result.shape, result.stride())

    scene = Scene(shape, dtypes, layouts, seed=seed)
    batch = [calls.call_of(registry.find(op), scene, seed) for op in STRIDE_RULES]
    with interpreted(), fused() as report:
        ours = list(map(described, batch))
    assert ours == list(map(described, batch))
    assert report.ops_fused


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_an_operand_of_another_dtype_is_rounded_where_eager_rounds_it(dtype):
    """Eager's mul and div keep every digit of a second operand that has one element."""
    x, pairs = (torch.randn(128) * 300).to(dtype), []
    for other in (torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        y = torch.full((128,), 2051.1, dtype=torch.float64).to(other)
        pairs += [pair for each in (y, y[0], y[:1], y[0].expand(128)) for pair in [(x, each), (each, x)]]
    pairs += [(x, 2051.1), (x, 2051), (x[0], 2051.1)]
    functions = (torch.add, torch.sub, torch.mul, torch.div, torch.floor_divide, torch.remainder, torch.ge)
    with interpreted(), fused() as report:
        results = {(function, at): function(*pair) for function in functions for at, pair in enumerate(pairs)}
    assert not report.fallbacks
    assert not [key for key, result in results.items() if not torch.equal(result, key[0](*pairs[key[1]]))]
