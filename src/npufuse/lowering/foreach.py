"""Derives each foreach op from the declared op that it applies to every member of its lists."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from npufuse.ir.expr import Array, Scalar
from npufuse.ir.stage import Node
from npufuse.ir.trace import Trace
from npufuse.ir.view import IOTA, View
from npufuse.lowering import registry
from npufuse.torch_private import OpOverload, Parameter, name_of, parameters_of

PREFIX = "_foreach_"
_MEMBER_NAMES = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}
_LISTS = {"List[Tensor]": "Tensor", "List[number]": "number"}

Results = tuple[Array | None, ...]


class ForeachForm(NamedTuple):
    """How a foreach op's arguments become those of its member op."""

    member: OpOverload
    parameters: tuple[Parameter, ...]
    keywords: tuple[str | None, ...]  # For each parameter, the member's keyword for it, or None if it is positional.

    def split(self, args: tuple, kwargs: dict[str, Any]) -> list[tuple[tuple, dict[str, Any]]] | None:
        """The arguments of each member's call, or None if eager would reject the lists."""
        given = dict(enumerate(args))
        given.update((at, kwargs[each.name]) for at, each in enumerate(self.parameters) if each.name in kwargs)
        listed = {at for at in given if self.parameters[at].type in _LISTS}
        lengths = {len(given[at]) for at in listed}
        shared = [given[at] for at in given if self.parameters[at].type == "Tensor"]
        if len(lengths) != 1 or 0 in lengths or any(getattr(tensor, "shape", ()) for tensor in shared):
            return None
        count = lengths.pop()
        columns = {at: value if at in listed else [value] * count for at, value in given.items()}
        positional = [column for at, column in columns.items() if not self.keywords[at]]
        named = [(keyword, column) for at, column in columns.items() if (keyword := self.keywords[at])]
        return [
            (member_args, {keyword: column[index] for keyword, column in named})
            for index, member_args in enumerate(zip(*positional, strict=True))
        ]


class _Lowered(NamedTuple):
    """What the lowering of one member added to the trace."""

    arguments: list[Any]
    arrays: list[Array]
    scalars: range
    nodes: list[Node]
    results: Results


def lower_members(trace: Trace, members: list[tuple[tuple, dict[str, Any]]], lower: Callable[..., Results]) -> Results:
    """The results of all members. One that is like an earlier member gets a copy of its nodes, which is far quicker."""
    known: dict[Hashable, _Lowered] = {}
    results: list[Array | None] = []
    for args, kwargs in members:
        arguments = [*args, *kwargs.values()]
        key = tuple(
            [a.view[1:] if isinstance(a, Array) else repr(a[1:] if type(a) is Scalar else a) for a in arguments]
        )
        if key in known:
            results += _repeat(trace, known[key], arguments)
            continue
        arrays, scalars, nodes = len(trace.arrays), len(trace.scalars), len(trace.nodes)
        results += (own := lower(args, kwargs))
        if not trace.index_checks:
            added = trace.arrays[arrays:], range(scalars, len(trace.scalars)), trace.nodes[nodes:]
            known[key] = _Lowered(arguments, *added, own)
    return tuple(results)


def _repeat(trace: Trace, earlier: _Lowered, arguments: list[Any]) -> Results:
    buffers, slots = {IOTA: IOTA}, {slot: trace.scalar(trace.scalars[slot]).slot for slot in earlier.scalars}
    for old, new in zip(earlier.arguments, arguments, strict=True):
        if isinstance(old, Array):
            buffers[old.view.buffer] = new.view.buffer
        elif type(old) is Scalar:
            slots[old.slot] = new.slot

    def moved(view: View) -> View:
        return View(buffers[view.buffer], *view[1:])

    for array in earlier.arrays:
        buffers[array.view.buffer] = len(trace.arrays)
        trace.arrays.append(Array(moved(array.view)))
    for node in earlier.nodes:
        trace.nodes.append(copy := node.over(tuple(map(moved, node.loads)), moved(node.store)))
        copy.scalars = tuple([slots[slot] for slot in node.scalars])
    return tuple([None if result is None else Array(moved(result.view)) for result in earlier.results])


def find(op: OpOverload) -> ForeachForm | None:
    name, parameters = name_of(op), parameters_of(op)
    if op.namespace != "aten" or not name.startswith(PREFIX) or any(each.is_out for each in parameters):
        return None
    base = registry.functional_name(name).removeprefix(PREFIX)
    for member in registry.overloads("aten", _MEMBER_NAMES.get(base, base) + "_" * name.endswith("_")):
        keywords = _match(parameters, parameters_of(member))
        if keywords is not None and registry.find(member):
            return ForeachForm(member, parameters, keywords)
    return None


def _match(listed: tuple[Parameter, ...], single: tuple[Parameter, ...]) -> tuple[str | None, ...] | None:
    """Pairs the parameters by keyword, or else by position. The member's other parameters must have defaults."""
    keywords = {each.name: each for each in single if each.is_keyword}
    if len(listed) > len(single):
        return None
    pairs = [(each, keywords.get(each.name, single[at])) for at, each in enumerate(listed)]
    unpaired = {each.name for each in single if not each.is_optional} - {partner.name for _, partner in pairs}
    if unpaired or any(_LISTS.get(each.type, each.type) != partner.type for each, partner in pairs):
        return None
    return tuple(partner.name if partner.is_keyword else None for _, partner in pairs)


def forms() -> Iterator[tuple[OpOverload, ForeachForm]]:
    """Every foreach overload that is fused."""
    bases = {registry.functional_name(name) for name in registry.names()} | set(_MEMBER_NAMES)
    for name in sorted(PREFIX + base + suffix for base in bases for suffix in ("", "_")):
        yield from ((op, found) for op in registry.overloads("aten", name) if (found := find(op)))


def names() -> set[str]:
    return {name_of(op) for op, _ in forms()}
