"""Stands guards in for attributes of other packages, and puts back exactly what was there."""

import functools
import pkgutil
from collections.abc import Callable
from operator import is_
from types import MethodType
from typing import Any

from npufuse.torch_private import hide_from_dynamo

Function = Callable[..., Any]
Rule = Callable[[Function], Function]  # Given a function, it returns the guarded one.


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


class Patches:
    """The guards of one class or module. Every block pays for `apply` and `revert`, so they loop in C if they can."""

    def __init__(self, owner: Any) -> None:
        self.owner, self._attributes = owner, vars(owner)
        self._is_class = isinstance(owner, type)  # A class has to be told of each change, for its caches and slots.
        self._rules: dict[str, Rule] = {}
        self.guards: dict[str, Guard] = {}
        self._replaced: dict[str, Any] = {}  # None where the attribute is inherited.
        self._inherits = False

    def add(self, name: str, rule: Rule) -> None:
        self._rules[name] = rule
        self._adopt(name)

    def _adopt(self, name: str) -> None:
        guard = found = self._attributes.get(name)
        # Someone may have saved a guard in one block, and put it back after that had ended.
        if type(guard) is not Guard:
            owner = self.owner
            home = f"{owner.__module__}:{owner.__qualname__}." if self._is_class else f"{owner.__name__}:"
            guard = Guard(getattr(owner, name), self._rules[name], found, home + name)
        self.guards[name], self._replaced[name] = guard, guard._replaced
        self._inherits |= guard._replaced is None

    def _holds(self, values: dict[str, Any]) -> bool:
        return all(map(is_, map(self._attributes.get, values), values.values()))

    def apply(self) -> None:
        """A guard is built again only if someone else has replaced its attribute."""
        if not self._holds(self._replaced):
            for name, replaced in self._replaced.items():
                if self._attributes.get(name) is not replaced:
                    self._adopt(name)
        if self._is_class:
            owner = self.owner
            for name, guard in self.guards.items():
                setattr(owner, name, guard)
        else:
            self._attributes.update(self.guards)

    def revert(self) -> None:
        """An attribute that someone else has replaced meanwhile stays theirs."""
        owner, is_intact = self.owner, self._holds(self.guards)
        if is_intact and not (self._is_class or self._inherits):
            self._attributes.update(self._replaced)
            return
        for name, replaced in self._replaced.items():
            if is_intact or self._attributes.get(name) is self.guards[name]:
                if replaced is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, replaced)
