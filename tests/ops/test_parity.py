"""Every declared op, in each of its dtypes, on both backends. The calls of a test share their kernels."""

import re
from functools import cache, partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ops import accuracy, calls, fitting
from ops.calls import Scene, attempt, batch_of, fused_forms, plain_numbers
from ops.oracle import assert_as_eager, fused, is_close, leaves, same, same_bits

from npufuse import Refusal
from npufuse.torch_private import name_of

ON_ASCEND = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.bool]
TARGETS = [("auto", dtype) for dtype in calls.DTYPES] + [("ascend-sim", dtype) for dtype in ON_ASCEND]
each_target = pytest.mark.parametrize(("backend", "dtype"), TARGETS, ids=str)

_BIT_EQUAL = re.compile(r"add|r?sub|mul|div|neg|abs|where|masked_fill|clone|_to_copy|floor|ceil|trunc|round|\w*full\w*")
_EQUAL = re.compile(r"maximum|minimum|clamp\w*|relu|hardtanh|threshold\w*|sign|sgn")  # A tie of zeros has either sign.


def run(batch):
    return [op(**arguments) for op, arguments in batch]


def named(backend):
    return "cpu" if backend == "auto" else backend


def pointwise_forms(backend, dtype):
    """Leaves out the ops that would only compile their float32 formula again, with a cast before or after it."""

    def is_new(form):
        name = name_of(form.op)
        if dtype.is_floating_point:  # test_accuracy.py gives these every 16-bit value.
            return dtype.itemsize > 2 or name not in (*accuracy.ELEMENTARY, "lgamma", "digamma", "polygamma")
        return str(dtype).removeprefix("torch.") in form.declaration.dtypes or name in ("div", "sqrt")

    return [form for form in fused_forms(backend, dtype) if form.declaration.is_pointwise and is_new(form)]


class Extremes(Scene):
    """Every pair of extreme values, then random ones. Its rows are whole vectors, so eager has no scalar tail."""

    def __init__(self, dtype, layout="padded"):
        super().__init__((48, 128), [dtype], [layout], plain_numbers(dtype))
        self._made = 0

    def values(self, shape, dtype):
        # No wider type can arbitrate where eager's float64 overflows or cancels, so it gets milder values.
        pool = calls.extremes(torch.float16 if dtype is torch.float64 else dtype).to(dtype)
        if shape != self.shape:
            return pool[-1].expand(shape)
        rows, columns = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
        spread = torch.randn(shape, generator=self.generator) * 4
        self._made += 1
        index = {1: columns, 2: rows}.get(self._made, (spread * 1000).long()) % len(pool)
        return torch.where((rows < 36) & (columns < 108), pool[index], spread.to(dtype))


@cache
def unsettled(dtype):
    """The ops whose vector and scalar loops disagree, in eager itself, on NaN, an infinity or a zero."""

    def results(layout):
        scene = Scene((8, 128), [dtype], [layout], plain_numbers(dtype), special=True)
        return {
            (call.op, at): leaves(call())[0] for at, call in enumerate(batch_of(pointwise_forms("auto", dtype), scene))
        }

    vector, scalar = results("contiguous"), results("stepped")
    return {op for (op, at), result in vector.items() if not is_close(result, scalar[op, at]).all()}


@each_target
def test_pointwise_ops_on_ordinary_and_special_values(op_parity, backend, dtype):
    forms = pointwise_forms(backend, dtype)

    @settings(max_examples=3)
    @given(st.integers(2, 9), st.integers(2, 70), calls.seeds)
    def check(rows, columns, seed):
        scene, plain = (
            Scene((rows, columns), [dtype], ["padded"], plain_numbers(dtype), seed, special)
            for special in (True, False)
        )
        batch = batch_of([form for form in forms if form.op not in unsettled(dtype)], scene)
        batch += batch_of([form for form in forms if form.op in unsettled(dtype)], plain)
        (report,) = op_parity(run, batch, backends=named(backend)).values()
        assert not report.fallbacks

    check()


@each_target
def test_pointwise_ops_on_extreme_values(backend, dtype):
    forms = pointwise_forms(backend, dtype)
    batch = batch_of([form for form in forms if form.op not in unsettled(dtype)], Extremes(dtype))
    batch += batch_of([form for form in forms if form.op in unsettled(dtype)], Extremes(dtype))
    with fused(backend) as report:
        results = run(batch)
    assert report.launches and not report.fallbacks
    failures = []
    for call, result in zip(batch, results, strict=True):
        name, is_plain = name_of(call.op), not (call.arguments.get("alpha") or call.arguments.get("rounding_mode"))
        agree = same_bits if _BIT_EQUAL.fullmatch(name) and is_plain else same if _EQUAL.fullmatch(name) else is_close
        excuse = "each" if agree is is_close else None
        expected, operands = call(), [each for each in call.arguments.values() if isinstance(each, torch.Tensor)]
        if backend == "ascend-sim" and name in ("lerp", "addcmul") and dtype.is_floating_point:
            # Ascend has no fused multiply-add, so there a product can overflow though the sum would not.
            huge = sum(each.isfinite() & (each.float().square() == torch.inf) for each in operands) > 0
            result = torch.where(huge, expected, result)
        try:
            assert_as_eager(result, expected, partial(calls.in_float64, call), agree=agree, excuse=excuse)
        except AssertionError as error:
            failures.append(f"{call.op}: {error}")
    assert not failures, "\n".join(failures)


def check_whole_tensor_ops(backend, forms, scene):
    batch = batch_of(forms, scene, seeds=[0])
    with fused(backend) as report:
        results = run(batch)
    assert report.launches
    for call, result in zip(batch, results, strict=True):
        assert_as_eager(result, call(), partial(calls.in_float64, call))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64], ids=str)
def test_ops_with_fitted_arguments(backend, dtype):
    """These share no kernels, so they are compiled in two dtypes here, and in float32 as models use them."""
    forms = [form for form in fused_forms(backend, dtype) if fitting.maker_for(name_of(form.op))]
    check_whole_tensor_ops(backend, forms, Scene((3, 5, 37), [dtype], numbers=plain_numbers(dtype)))


@each_target
def test_reductions_norms_copies_and_products(backend, dtype):
    # The batch-norm ops that have no kernel on the CPU are held to their formulas in test_batch_norm.py.
    forms = [form for form in fused_forms(backend, dtype) if not form.declaration.is_pointwise]
    forms = [form for form in forms if not fitting.maker_for(name_of(form.op))]

    @settings(max_examples=3)
    @given(st.tuples(st.integers(3, 5), st.integers(3, 6), st.integers(3, 70)), calls.seeds)
    def check(shape, seed):
        check_whole_tensor_ops(backend, forms, Scene(shape, [dtype], numbers=plain_numbers(dtype), seed=seed))

    check()


def test_any_form_in_any_layout(op_parity, backend):
    """In-place and out= forms too. Each example is a kernel or two of its own, so there are few."""

    @settings(max_examples=40 if backend == "auto" else 20)
    @given(st.sampled_from(ON_ASCEND), calls.shapes, calls.layouts, calls.seeds, st.data())
    def check(dtype, shape, layouts, seed, data):
        declarations = {form.declaration for form in pointwise_forms(backend, dtype)}
        forms = st.sampled_from([form for form in calls.FORMS if form.declaration in declarations])
        scene = Scene(shape, [dtype], layouts, plain_numbers(dtype), seed)
        chosen = data.draw(st.lists(forms, min_size=6, max_size=6))
        batch = [calls.targeted(form, scene, seed) for form in chosen]
        batch = [call for call in batch if call and attempt(calls.copied(call)) is not None]
        trial = list(map(calls.copied, batch))
        with fused(backend) as report:
            run(trial)
        refusals = {reason for _, reason in report.fallbacks}
        # The last call is fused whatever the layouts, since Ascend may refuse all the others.
        flags = torch.ones(9, dtype=torch.bool)
        op_parity(lambda batch, x: (run(batch), ~x), batch, flags, backends=named(backend), refusal=refusals)

    check()


@each_target
def test_casts_have_eagers_bits(backend, dtype):
    x = calls.extremes(dtype)
    x = torch.cat([x, torch.linspace(-300, 300, 2401).to(dtype), torch.tensor([65519.9, 65520.0, 1.00391]).to(dtype)])
    targets = [target for name, target in TARGETS if name == backend]
    with fused(backend) as report:
        results = [x.to(target, copy=True) for target in targets]
        copies = [torch.empty_like(x, dtype=target).copy_(x) for target in targets]
    assert report.launches and not report.fallbacks
    for target, result in zip(targets * 2, results + copies, strict=True):
        agrees = same_bits(result, x.to(target))
        if dtype.is_floating_point and not target.is_floating_point and target is not torch.bool:
            info = torch.iinfo(target)
            agrees |= ~((x > info.min - 1.0) & (x < info.max + 1.0))  # C leaves the result undefined.
        assert agrees.all(), (target, x[~agrees], result[~agrees])


@pytest.mark.parametrize("dtype", calls.DTYPES, ids=str)
def test_declared_dtypes_are_fused_on_the_cpu(dtype):
    excuses = set() if dtype.is_floating_point else {calls.EAGER_RAISES, Refusal.INTEGER_DIVISION}
    for declaration in calls.DECLARATIONS:
        if str(dtype).removeprefix("torch.") in declaration.dtypes:
            assert (calls.declared_refusals(declaration, "auto", dtype) or set()) <= excuses, declaration.op
