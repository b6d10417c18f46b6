"""Checks that a function behaves the same fused as in eager. The `op_parity` fixture is `assert_parity`."""

import shutil
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from npufuse.api import fusion
from npufuse.api.extension import why_not_pointwise
from npufuse.backends.compiler import HostCompiler
from npufuse.choices import choose
from npufuse.lowering import registry
from npufuse.refusal import Refusal
from npufuse.report import Report
from npufuse.torch_private import flatten, map_tensors, returns_one_tensor

Expected = Refusal | str | Iterable[Refusal | str]


def available_backends() -> list[str]:
    """Those of "cpu", "ascend-sim" and "npu" that this machine can run."""
    backends = ["cpu"]
    if shutil.which(HostCompiler("CXX", "c++", (), Path()).command()[0]):
        backends.append("ascend-sim")
    if hasattr(torch, "npu") and torch.npu.is_available():
        backends.append("npu")
    return backends


def assert_parity(
    function: Callable[..., Any],
    *args: Any,
    refusal: Expected | Mapping[str, Expected] | None = None,
    launches: int | None = None,
    exact: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    backends: Iterable[str] | None = None,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> dict[str, Report]:
    """Calls `function(*args, **kwargs)` on copies of the arguments, eagerly and fused, and returns the reports.

    It compares the results, the arguments afterwards and, where arguments require them, the gradients: values, dtypes
    and strides. It fails if nothing was fused, or if an op that has a formula or could have one was left to PyTorch.

    refusal: the reasons for which such ops may be left: a `Refusal` or its name, a list of them, or a dictionary of
        those by backend. The report must hold each, and nothing need be fused then.
    launches: the exact number of launches.
    exact: the values must be equal. Otherwise `rtol` and `atol` are those of `torch.testing.assert_close`.
    options: further options of `fusion`.
    """
    __tracebackhide__ = True
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": rtol, "atol": atol}
    names = [backends] if isinstance(backends, str) else backends or available_backends()
    reports = {}
    for backend in [choose("backend", name, ("cpu", "ascend-sim", "npu")) for name in names]:
        device = "npu" if backend == "npu" else "cpu"
        expected = _outcome(function, *_copies((args, kwargs), device))
        copies = _copies((args, kwargs), device)
        defaults = {"backend": backend if backend == "ascend-sim" else "auto", "min_numel": 0, "poison": True}
        with fusion(**{**defaults, **(options or {})}) as report:
            actual = _outcome(function, *copies)
        for part in expected:
            assert_same(actual[part], expected[part], f"{part} on {backend}", **tolerance)
        _check_report(report, backend, refusal.get(backend) if isinstance(refusal, Mapping) else refusal, launches)
        reports[backend] = report
    return reports


def assert_same(actual: Any, expected: Any, what: str = "result", **tolerance: Any) -> None:
    """Compares nested results: tensors by value, dtype and strides, and anything else by equality."""
    __tracebackhide__ = True
    (ours, our_structure), (theirs, their_structure) = flatten(actual), flatten(expected)
    assert our_structure == their_structure, f"{what}: the structure is {our_structure}, not {their_structure}"
    for index, (left, right) in enumerate(zip(ours, theirs, strict=True)):
        where = f"{what}, item {index}"
        assert type(left) is type(right), f"{where}: {type(left)} is not {type(right)}"
        if isinstance(right, torch.Tensor | float):
            message = f"{where}: {{}}".format
            torch.testing.assert_close(left, right, equal_nan=True, msg=message, **tolerance)
            assert _strides(left) == _strides(right), f"{where}: strides {_strides(left)} are not {_strides(right)}"
        else:
            assert left == right, f"{where}: {left!r} is not {right!r}"


def _strides(tensor: Any) -> list[int]:
    """The strides that matter: that of an axis of size 1 leads nowhere."""
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided or not tensor.numel():
        return []
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _copies(arguments: Any, device: str) -> Any:
    """Copies that keep the tensors' strides, and what memory they share."""
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is not torch.strided:
            return tensor.detach().to(device, copy=True)
        if id(tensor) not in copies:
            storage = tensor.untyped_storage()
            if storage not in storages:
                raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
                storages[storage] = raw.to(device, copy=True).untyped_storage()
            blank = torch.empty(0, dtype=tensor.dtype, device=device)
            blank.set_(storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
            copies[id(tensor)] = blank.requires_grad_(tensor.requires_grad)
        return copies[id(tensor)]

    return map_tensors(copy, arguments)


def _outcome(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    def differentiable(tree: Any) -> list[torch.Tensor]:
        return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, torch.Tensor) and leaf.requires_grad]

    inputs = differentiable((args, kwargs))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        result = function(*args, **kwargs)
        outputs, gradients = differentiable(result), None
        if inputs and outputs:
            upstream = [torch.randn_like(output) for output in outputs]
            gradients = torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)
    tensors = [leaf for leaf in flatten((args, kwargs))[0] if isinstance(leaf, torch.Tensor)]
    return {"result": result, "arguments": tensors, "gradients": gradients}


def _check_report(report: Report, backend: str, expected: Expected | None, launches: int | None) -> None:
    __tracebackhide__ = True
    named = [_refusal(each) for each in ([expected] if isinstance(expected, str) else expected or ())]
    assert named or report.launches or report.gemms, f"nothing was fused on {backend}:\n{report}"
    reasons = {reason for _, reason in report.fallbacks}
    for refusal in named:
        assert refusal in reasons, f"no call was refused as {refusal.name} on {backend}:\n{report}"
    left = [
        f'{op} was left to PyTorch on {backend}: {reason}. If that is meant, pass refusal="{reason.name.lower()}".'
        for op, reason in report.fallbacks
        if reason not in named and _could_have_formula(op, reason)
    ]
    assert not left, "\n".join(left)
    assert launches in (None, report.launches), f"expected {launches} launches on {backend}:\n{report}"


def _refusal(given: Refusal | str) -> Refusal:
    if isinstance(given, Refusal):
        return given
    return Refusal[choose("refusal", given, [name.lower() for name in Refusal.__members__]).upper()]


def _could_have_formula(label: str, reason: Refusal) -> bool:
    """Torch's tags say which of its own ops are pointwise. Of any other op, only the schema can tell."""
    op = attrgetter(label)(torch.ops)
    if reason not in (Refusal.UNSUPPORTED_OP, Refusal.FUSED_OPTIMIZER):
        form = registry.find(op)
        return not (form and form.declaration.is_vendor)
    if op.namespace == "aten":
        return torch.Tag.pointwise in op.tags and returns_one_tensor(op)
    return why_not_pointwise(op) is None
