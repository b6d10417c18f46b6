"""Replaces attributes of torch while blocks need that, and puts back exactly what was there."""

import functools
import pkgutil
import threading
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from npufuse import forks
from npufuse.torch_private import hide_from_dynamo

Function = Callable[..., Any]
Rule = Callable[[Any], Function]  # Given what an attribute holds, it returns what is to stand there.
Replacement = tuple[Any, str, Rule]  # A class or a module, the name of its attribute, and the rule for that.


class Wrapper:
    """A function that passes for the one that it wraps, also to whoever keeps it after the block.

    `__torch_function__` handlers, `torch.overrides` and Dynamo keep tables of torch's methods, built at any time. So a
    wrapper equals its original, and `isinstance` takes it for one.
    """

    __wrapped__: Function

    def __init__(self, rule: Rule, path: str, original: Function) -> None:
        self._function, self._path = rule(original), path
        hide_from_dynamo(self._function)
        for wrapper in (self, self._function):
            functools.update_wrapper(wrapper, original, updated=())

    def __get__(self, instance: object, _owner: object = None) -> Any:
        return self if instance is None else MethodType(self._function, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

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


hide_from_dynamo(Wrapper.__get__, Wrapper.__call__)


def wrapping(rule: Rule, owner: Any, names: str) -> list[Replacement]:
    """Replacements by a `Wrapper`. A name that this release of torch lacks is passed over."""
    home = f"{owner.__module__}:{owner.__qualname__}." if isinstance(owner, type) else f"{owner.__name__}:"
    return [
        (owner, name, functools.partial(Wrapper, rule, home + name)) for name in names.split() if hasattr(owner, name)
    ]


_INHERITED = object()


class _Patch:
    def __init__(self, owner: Any, name: str, rule: Rule) -> None:
        self.owner, self.name, self.rule, self.attributes = owner, name, rule, vars(owner)
        self._made: list[tuple[Function, object]] = []  # Each stand-in so far, with what it replaced.
        self.ours = self.replaced = object()

    def apply(self) -> None:
        found = self.attributes.get(self.name, _INHERITED)
        if found is not self.replaced:
            # Others have patched it. They may have saved a stand-in of ours, and put that back since.
            known = next((pair for pair in self._made if pair[0] is found), None)
            if known is None:
                self._made = [*self._made[-7:], known := (self.rule(getattr(self.owner, self.name)), found)]
            self.ours, self.replaced = known
        setattr(self.owner, self.name, self.ours)

    def revert(self) -> None:
        """An attribute that someone else has replaced meanwhile stays theirs."""
        if self.attributes.get(self.name) is self.ours:
            if self.replaced is _INHERITED:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.replaced)


class Patches:
    """They are in place while they have a user, on any thread. `acquire` and `release` may be repeated."""

    def __init__(self, replacements: Iterable[Replacement]) -> None:
        self._patches = [_Patch(*each) for each in replacements]
        self._lock = forks.unlocked_in_child(threading.RLock())
        self.users: set[object] = set()
        forks.reset_in_child(self._reset)

    def extend(self, replacements: Iterable[Replacement]) -> None:
        with self._lock:
            for each in replacements:
                self._patches.append(patch := _Patch(*each))
                if self.users:
                    patch.apply()

    def acquire(self, user: object) -> None:
        with self._lock:
            self.users.add(user)
            if len(self.users) == 1:
                for patch in self._patches:
                    patch.apply()

    def release(self, user: object) -> None:
        with self._lock:
            if user in self.users:
                if len(self.users) == 1:
                    for patch in self._patches:
                        patch.revert()
                self.users.remove(user)

    def _reset(self) -> None:
        self.users = {self}
        self.release(self)
