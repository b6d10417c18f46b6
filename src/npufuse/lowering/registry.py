"""The table of declared ops. An op's in-place and out= forms are found from its schema, not declared."""

import re
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from npufuse.ir.prims import FLOATS, DType
from npufuse.torch_private import OpOverload, Parameter, name_of, parameters_of

# It takes a `Trace` and the op's arguments, each tensor as an `Array` and each run-time number as a `Scalar`. It
# returns the results as arrays, or raises `Refused`.
Lowering = Callable[..., Any]
Declared = TypeVar("Declared", bound=Callable[..., Any])

# What people write, and a pattern for the declared ops that it arrives as, forward and backward.
_WRITTEN_AS = {
    "batch_norm instance_norm": r"_?(native_)?batch_norm\w*",
    "cast to float half bfloat16 double long type_as": "_to_copy",
    "contiguous": "clone",
    "concat concatenate": "cat",
    "cross_entropy": r"_log_softmax\w*|nll_loss\w+",
    "group_norm": r"native_group_norm\w*",
    "interpolate upsample": r"_?upsample_nearest\w+",
    "kl_div": "xlogy",
    "layer_norm": r"native_layer_norm\w*",
    "linear": "addmm|mm",
    "logsigmoid": r"log_sigmoid\w+",
    "log_softmax": r"_log_softmax\w*",
    "nll_loss": r"nll_loss\w+",
    "norm vector_norm": "linalg_vector_norm",
    "one_hot": "scatter",
    "pad": r"constant_pad_nd|(reflection|replication)_pad\w+",
    "prelu": r"_prelu_kernel\w*",
    "relu6": r"hardtanh\w*",
    "softmax": r"(_safe)?_softmax\w*",
}


class _WholeNumbers:
    def __contains__(self, number: Any) -> bool:
        return number % 1 == 0 and str(number) != "-0.0"  # As a key, -0.0 would be taken for 0.0.


WHOLE_NUMBERS = _WholeNumbers()  # The `constants` of an op that has to know the value of a float such as 2.0.


@dataclass(frozen=True, eq=False)
class Declaration:
    op: OpOverload
    lower: Lowering
    dtypes: frozenset[DType] = FLOATS  # For the docs and the tests. The lowering enforces it.
    is_pointwise: bool = False  # Each element of the result depends only on the same element of each operand.
    is_probed: bool = False  # PyTorch's kernel is tried on one element, to learn whether the call would raise.
    takes_numbers: bool = False  # Its ints are operands, to be passed at launch. Otherwise they are axes or sizes.
    constants: Container[float] = ()  # Numbers that choose the formula, and so are not passed at launch.
    fuses_out: bool = True  # False if eager's out= form resizes or restrides its target in a way of its own.
    is_vendor: bool = False  # The vendor's kernel does the work, as a node of the graph, so fusing saves none of it.
    size: Callable[..., int] | None = None  # The elements that a call works on, if its operands' sizes mislead.
    # Whether a call's formula walks all of the first argument, where eager touches a few elements. That pays only in
    # the kernel that computes the argument, so by default such a call is fused only if the argument is pending.
    sweeps: Callable[..., bool] | None = None


class OpForm(NamedTuple):
    """One overload that a declaration serves."""

    op: OpOverload
    declaration: Declaration
    target: str | None  # The argument that an in-place or out= form writes and returns.


_declarations: dict[tuple[str, str, tuple[str, ...]], Declaration] = {}
on_change: list[Callable[[], None]] = []  # Whoever memoises `find` adds a way to forget.


def declare(*ops: OpOverload, **traits: Any) -> Callable[[Declared], Declared]:
    """Declares the decorated lowering for these functional overloads. `traits` are fields of `Declaration`."""

    def register(lower: Declared) -> Declared:
        for op in ops:
            _declarations[op.namespace, name_of(op), input_types(parameters_of(op))] = Declaration(op, lower, **traits)
        for forget in on_change:
            forget()
        return lower

    return register


def input_types(parameters: Collection[Parameter]) -> tuple[str, ...]:
    return tuple(parameter.type for parameter in parameters if not parameter.is_out)


def functional_name(name: str) -> str:
    return re.sub(r"^__i(\w+)__$", r"__\1__", name) if name.endswith("__") else name.removesuffix("_")


def find(op: OpOverload) -> OpForm | None:
    name, parameters = name_of(op), parameters_of(op)
    declaration = _declarations.get((op.namespace, functional_name(name), input_types(parameters)))
    targets = [parameter.name for parameter in parameters if parameter.is_out]
    if name != functional_name(name):
        targets.append(parameters[0].name)
    if declaration is None or len(targets) > 1 or (parameters[-1].is_out and not declaration.fuses_out):
        return None
    return OpForm(op, declaration, targets[0] if targets else None)


def overloads(namespace: str, name: str) -> list[OpOverload]:
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


def _spellings(name: str) -> tuple[str, str]:
    return name, f"__i{name[2:]}" if name.endswith("__") else f"{name}_"


def forms() -> Iterator[OpForm]:
    """Every overload that is fused, other than the foreach ones."""
    for namespace, name in dict.fromkeys(key[:2] for key in _declarations):
        for spelling in _spellings(name):
            yield from filter(None, map(find, overloads(namespace, spelling)))


def names() -> set[str]:
    """The names of the declared ops and of their in-place forms."""
    return {name_of(form.op) for form in forms()}


def by_name() -> dict[str, frozenset[str]]:
    """Each name that can stand for fused ops, with the names of those ops: "softmax" gives `_softmax` and others."""
    declared = names()
    functional = {functional_name(name) for name in declared}
    written = {
        word: frozenset(name for name in functional if re.fullmatch(pattern, name))
        for words, pattern in _WRITTEN_AS.items()
        for word in words.split()
    }
    return written | {name: frozenset({name}) for name in declared}
