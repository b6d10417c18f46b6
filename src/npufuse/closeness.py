"""What counts as close: element by element for one op, and as a whole for a program, whose rounding adds up."""

from collections.abc import Sequence

import torch

# For one op: the relative and absolute tolerances of `torch.testing.assert_close`, which `op_parity` calls.
_OF_AN_ELEMENT = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
# For a program: the relative error of a whole tensor, by the bytes of one real number.
_OF_A_TENSOR = {2: 1e-2, 4: 1e-4, 8: 1e-9}


def tolerance(dtype: torch.dtype) -> tuple[float, float]:
    """Relative and absolute. Integers have none."""
    return _OF_AN_ELEMENT.get(dtype, (0.0, 0.0))


def distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Zero between equal infinities and between NaNs, and infinite between one of those and anything else."""
    apart = (a - b).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    return apart.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def largest(tensor: torch.Tensor) -> float:
    """The greatest finite magnitude."""
    return _finite(tensor).abs().max().item()


def is_close(actual: torch.Tensor, expected: torch.Tensor, slack: float = 0.0) -> torch.Tensor:
    """For each element, whether it is within `slack` beyond the tolerance of its dtype."""
    if not actual.is_floating_point():
        return actual == expected
    relative, absolute = tolerance(actual.dtype)
    return distance(_wide(actual), _wide(expected)) <= absolute + slack + relative * _finite(expected).abs()


def describe(actual: torch.Tensor, expected: torch.Tensor, is_right: torch.Tensor) -> str | None:
    """Names the worst of the elements that are not right, if there is one."""
    if is_right.all():
        return None
    errors = distance(_wide(actual), _wide(expected)).masked_fill(is_right, -1)
    index = tuple(int(position) for position in torch.unravel_index(errors.argmax(), errors.shape))
    return (
        f"{int((~is_right).sum())} of {actual.numel()} elements differ, and the worst, at index {list(index)},"
        f" is {actual[index].item()} where eager has {expected[index].item()}"
    )


def agreement(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> tuple[float, bool]:
    """The largest relative error of a tensor as a whole, and whether each is within the bound for its dtype."""
    if [(a.shape, a.dtype) for a in actual] != [(e.shape, e.dtype) for e in expected]:
        return float("inf"), False
    errors = [(_relative_error(a.cpu(), e.cpu()), e.dtype.to_real()) for a, e in zip(actual, expected, strict=True)]
    agrees = all(
        error <= (_OF_A_TENSOR.get(dtype.itemsize, 0) if dtype.is_floating_point else 0) for error, dtype in errors
    )
    return max((error for error, _ in errors), default=0.0), agrees


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    apart = distance(_wide(actual), _wide(expected)).norm()
    return (apart / _finite(expected).norm()).item() if apart else 0.0


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return _wide(tensor).nan_to_num(0, 0, 0)
