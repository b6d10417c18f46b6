"""Where eager's ops differ from one device to the next. Lowerings read this, and never ask which device it is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

Arguments = dict[str, Any]  # By the names in the op's schema. A tensor is an `Array`, and a run-time number a `Scalar`.


class Rule(NamedTuple):
    """How one op, in all its forms, differs from the CPU's."""

    is_row_major: bool = False  # Its new tensors are, whatever its operands' layout.
    # Gives the arguments on which the CPU's op does what the device's does on these. None refuses the call.
    translate: Callable[[Arguments], Arguments | None] = dict


@dataclass(frozen=True, eq=False)
class Conventions:
    """The defaults are those of PyTorch's CPU kernels."""

    rule_for: Callable[[Any], Rule] = lambda op: Rule()  # It takes the overload that was declared.
    wide_statistics: bool = False  # Layer and batch norm's statistics and weight gradients are always float32.
    saves_variance: bool = False  # Batch norm hands its backward the biased variance, not the inverse deviation.
    empty_unused_statistics: bool = True  # In evaluation, batch norm saves empty tensors rather than full-sized ones.
    saves_sigmoid_tail: bool = True  # Log-sigmoid hands its backward exp(-|x|), and not an empty tensor.
    checks_indices: bool = True  # An index that is out of range raises at the call.
