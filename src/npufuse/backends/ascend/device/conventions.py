"""Where torch_npu's ops on an Atlas A2 or A3 mean something else than the CPU's, as read in the vendor's op-plugin."""

import os
from collections.abc import Callable
from functools import cache

from torch_npu import npu

from npufuse.ir.conventions import Arguments, Conventions, Rule
from npufuse.ir.expr import Array
from npufuse.ir.prims import F32, I32
from npufuse.torch_private import OpOverload, has_kernel, name_of

Translation = Callable[[Arguments], Arguments | None]


def _left(given: Arguments) -> None:
    return None


def _left_if(condition: Callable[[Arguments], object]) -> Translation:
    return lambda given: None if condition(given) else given


def _tensors_differ(given: Arguments) -> bool:
    return len({(arg.dtype, arg.shape) for arg in given.values() if isinstance(arg, Array)}) > 1


def _parameters_are_wider(given: Arguments) -> bool:
    return any(given[name] is not None and given[name].dtype is not given["input"].dtype for name in ("weight", "bias"))


def _rounds_eps(given: Arguments) -> bool:
    """The CPU rounds 1 - eps to 16 bits, which can make it 1. Whether the vendor does is unpublished."""
    return given["eps"] is not None and given["self"].dtype is not F32


@cache
def _gelu_is_always_tanh() -> bool | None:
    """torch_npu reads its switch at its first gelu. If the program has moved the switch, that reading is unknown."""
    if not hasattr(npu, "are_compatible_impl_enabled"):  # The first release for torch 2.9.0 has no switch.
        return True
    is_compatible = npu.are_compatible_impl_enabled()
    return not is_compatible if is_compatible == (os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1") else None


def _gelu(given: Arguments) -> Arguments | None:
    if given["approximate"] != "none":
        return given
    is_tanh = _gelu_is_always_tanh()
    return None if is_tanh is None else given | {"approximate": "tanh" if is_tanh else "none"}


# Each row has names of ops or of overloads, and what becomes of their calls.
_TABLE: list[tuple[str, Translation]] = [
    ("gelu gelu_backward", _gelu),
    # The result takes the dtype and shape of one operand, where the CPU's is promoted and broadcast.
    (
        "elu_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward silu_backward"
        " tanh_backward threshold_backward",
        _left_if(_tensors_differ),
    ),
    ("logit", _left_if(lambda given: not given["self"].dtype.is_float or _rounds_eps(given))),  # Integers stay such.
    ("logit_backward", _left_if(lambda given: _tensors_differ(given) or _rounds_eps(given))),
    ("ldexp", _left_if(lambda given: not given["other"].dtype.is_float)),  # It has no kernel that scales exactly.
    ("native_dropout_backward", _left),  # Its mask has one bit for each element.
    ("exp", _left_if(lambda given: given["self"].dtype is I32)),  # The result is int32.
    ("ceil floor round trunc", _left_if(lambda given: not given["self"].dtype.is_float)),  # Some forms are a clone.
    ("ge", _left_if(lambda given: not isinstance(given["self"], Array))),  # After a host tensor it compares strictly.
    # A quotient that rounds up to a whole number can move these by a whole step, and the vendor's rule is unpublished.
    ("floor_divide fmod remainder round.decimals", _left),
    ("div.Tensor_mode div.Scalar_mode", _left_if(lambda given: given["rounding_mode"])),
    # The results are all float16 or all float32.
    (
        "batch_norm_gather_stats_with_counts batch_norm_backward_reduce",
        _left_if(lambda given: given["mean"].dtype is not F32),
    ),
    ("native_group_norm", _left_if(_parameters_are_wider)),  # Its statistics keep the input's dtype.
    ("_prelu_kernel_backward", _left),  # It sums the weight's gradient itself.
    ("argmax argmin", _left_if(lambda given: given["dim"] is None and given["keepdim"])),  # The axes are not kept.
    # It runs on the host, so it saves the CPU's statistics.
    ("_native_batch_norm_legit.no_stats", _left),
]
_TRANSLATIONS = {name: translate for names, translate in _TABLE for name in names.split()}

# torch_npu's kernels make row-major results, and PyTorch's generic ones follow the operands. These are the exceptions.
_IS_ROW_MAJOR = {"clone": False, "_to_copy": False, "_npu_dtype_cast": False, "_npu_dtype_cast_backward": False}
_IS_ROW_MAJOR |= {"_native_batch_norm_legit_no_training": True, "isinf": True, "ldexp": True}
_IS_ROW_MAJOR |= {"bitwise_and": True, "bitwise_or": True, "bitwise_xor": True}


@cache
def _rule_for(op: OpOverload) -> Rule:
    name = name_of(op)
    has_own_kernel = has_kernel(op, "PrivateUse1")
    return Rule(_IS_ROW_MAJOR.get(name, has_own_kernel), _TRANSLATIONS.get(op.__name__, _TRANSLATIONS.get(name, dict)))


TORCH_NPU = Conventions(
    _rule_for,
    wide_statistics=True,
    saves_variance=True,
    empty_unused_statistics=False,
    saves_sigmoid_tail=False,
    checks_indices=False,
)
