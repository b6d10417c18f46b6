"""Stands guards in for attributes of other packages, and puts back exactly what was there."""

import functools
import pkgutil
from collections.abc import Callable
from types import MethodType
from typing import Any

from npufuse.torch_private import hide_from_dynamo

Function = Callable[..., Any]
Rule = Callable[[Function], Function]  # Given a function, it returns the guarded one.

_INHERITED = object()


class Guard:
    """A guarded function that passes for the original, also to whoever keeps it after the block.

    `__torch_function__` handlers, `torch.overrides` and Dynamo keep tables of torch's methods, built at any time. So a
    guard equals its original, and `isinstance` takes it for one.
    """

    __wrapped__: Function

    def __init__(self, original: Function, rule: Rule, replaced: object, path: str) -> None:
        self._guarded, self._replaced, self._path = rule(original), replaced, path
        hide_from_dynamo(self._guarded)
        for wrapper in (self, self._guarded):
            functools.update_wrapper(wrapper, original, updated=())

    def __get__(self, instance: object, _owner: object = None) -> Any:
        return self if instance is None else MethodType(self._guarded, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._guarded(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["__wrapped__"], name)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Function, tuple[str]]:
        return pkgutil.resolve_name, (self._path,)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__wrapped__.__class__


hide_from_dynamo(Guard.__get__, Guard.__call__)


class Patch:
    """One attribute of a class or a module. Its guard is built again only if someone else has replaced it."""

    __slots__ = ("attributes", "guard", "name", "owner", "replaced", "rule")

    def __init__(self, owner: Any, name: str, rule: Rule) -> None:
        self.owner, self.name, self.rule, self.attributes = owner, name, rule, vars(owner)
        self.adopt(self.attributes.get(name, _INHERITED))

    def adopt(self, found: Any) -> None:
        if type(found) is Guard:  # Someone saved it in one block, and put it back after that had ended.
            self.guard = found
        else:
            owner = self.owner
            home = f"{owner.__module__}:{owner.__qualname__}." if isinstance(owner, type) else f"{owner.__name__}:"
            self.guard = Guard(getattr(owner, self.name), self.rule, found, home + self.name)
        self.replaced = self.guard._replaced


def apply(patches: list[Patch]) -> None:
    for patch in patches:
        found = patch.attributes.get(patch.name, _INHERITED)
        if found is not patch.replaced:
            patch.adopt(found)
        setattr(patch.owner, patch.name, patch.guard)


def revert(patches: list[Patch]) -> None:
    """An attribute that someone else has replaced meanwhile stays theirs."""
    for patch in patches:
        if patch.attributes.get(patch.name) is patch.guard:
            if patch.replaced is _INHERITED:
                delattr(patch.owner, patch.name)
            else:
                setattr(patch.owner, patch.name, patch.replaced)
