"""Stands guards in for attributes of other packages, and puts back exactly what was there."""

import functools
import gc
import pkgutil
import sys
from collections import deque
from collections.abc import Callable
from operator import call, is_
from types import BuiltinFunctionType, MethodType, WrapperDescriptorType
from typing import Any

from npufuse.torch_private import hide_from_dynamo

Function = Callable[..., Any]
Rule = Callable[[Function], Function]  # Given a function, it returns the guarded one.
Target = tuple[Any, str, Rule]  # A class or a module, the name of its attribute, and the rule for that.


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


class _Patch:
    """One attribute of a class or a module."""

    def __init__(self, owner: Any, name: str, rule: Rule) -> None:
        self.owner, self.rule = owner, rule
        self.name = sys.intern(name)  # Then a dictionary finds it without comparing characters.
        self.is_class = isinstance(owner, type)
        self.attributes = gc.get_referents(vars(owner))[0] if self.is_class else vars(owner)  # A class shows a proxy.
        self.adopt()

    def adopt(self) -> None:
        guard = found = self.attributes.get(self.name)
        # Someone may have saved a guard in one block, and put it back after that had ended.
        if type(guard) is not Guard:
            owner = self.owner
            home = f"{owner.__module__}:{owner.__qualname__}." if self.is_class else f"{owner.__name__}:"
            guard = Guard(getattr(owner, self.name), self.rule, found, home + self.name)
        self.guard, self.replaced = guard, guard._replaced  # None if the attribute is inherited.

    @property
    def is_native_slot(self) -> bool:
        """Python calls such a special method without looking it up, unless `setattr` tells the class of the change."""
        return self.name.startswith("__") and type(self.guard.__wrapped__) in (
            WrapperDescriptorType,
            BuiltinFunctionType,
        )

    def undo(self) -> Callable[[], None]:
        if self.replaced is None:
            return functools.partial(delattr, self.owner, self.name)
        return functools.partial(setattr, self.owner, self.name, self.replaced)


class Patches:
    """Every block pays for `apply` and `revert`, mostly with cold caches, so each is a prepared list of calls into C.

    They write to the owners' dictionaries. One `setattr` for each class then clears its cache of methods.
    """

    def __init__(self) -> None:
        self._patches: list[_Patch] = []
        self._prepare()

    def __len__(self) -> int:
        return len(self._patches)

    def extend(self, targets: list[Target], is_applied: bool) -> None:
        added = [_Patch(*target) for target in targets]
        self._patches = self._patches + added
        self._prepare()
        for patch in added if is_applied else ():
            setattr(patch.owner, patch.name, patch.guard)

    def _prepare(self) -> None:
        patches = self._patches
        self._places = [patch.attributes for patch in patches], [patch.name for patch in patches]
        self._guards, self._replaced = [patch.guard for patch in patches], [patch.replaced for patch in patches]
        self._applying: list[Callable[[], object]] = []
        self._reverting: list[Callable[[], object]] = []
        for owner in dict.fromkeys([patch.owner for patch in patches]):
            own = [patch for patch in patches if patch.owner is owner]
            told = ([patch for patch in own if patch.is_native_slot] or own[:1]) if own[0].is_class else []
            attributes, written = own[0].attributes, [patch for patch in own if patch not in told]
            if written:
                self._applying.append(functools.partial(attributes.update, {p.name: p.guard for p in written}))
            if replaced := {p.name: p.replaced for p in written if p.replaced is not None}:
                self._reverting.append(functools.partial(attributes.update, replaced))
            self._reverting += [functools.partial(attributes.pop, p.name) for p in written if p.replaced is None]
            self._applying += [functools.partial(setattr, owner, p.name, p.guard) for p in told]
            self._reverting += [patch.undo() for patch in told]

    def _are_in_place(self, values: list[Any]) -> bool:
        return all(map(is_, map(dict.get, *self._places), values))

    def apply(self) -> None:
        """A guard is built again only if someone else has replaced its attribute."""
        if self._are_in_place(self._replaced):
            deque(map(call, self._applying), 0)
            return
        for patch in self._patches:
            if patch.attributes.get(patch.name) is not patch.replaced:
                patch.adopt()
            setattr(patch.owner, patch.name, patch.guard)
        self._prepare()

    def revert(self) -> None:
        """An attribute that someone else has replaced meanwhile stays theirs."""
        if self._are_in_place(self._guards):
            deque(map(call, self._reverting), 0)
            return
        for patch in self._patches:
            if patch.attributes.get(patch.name) is patch.guard:
                patch.undo()()
