"""The one owner of what happens at `fork`.

A child has only the thread that forked. So no lock that another thread held will ever be released there, no build in
progress will end, and the blocks that were open will never be left. Modules name such state here, and the child
renews it in a fixed order: every lock first, then each module's state, from the lowest layer up.
"""

import logging  # noqa: F401  # Its own hook takes a lock that a flush needs, and the hook registered last runs first.
import os
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

Lock = TypeVar("Lock")
Action = TypeVar("Action", bound=Callable[[], object])

_locks: WeakSet[Any] = WeakSet()
_held_across: list[tuple[Any, Callable[[], object]]] = []
_resets: list[Callable[[], object]] = []


def unlocked_in_child(lock: Lock) -> Lock:
    """Returns the `Lock` or `RLock`, which a child will find free."""
    _locks.add(lock)
    return lock


def hold_across(lock: Any, prepare: Callable[[], object]) -> None:
    """The parent takes `lock`, calls `prepare` and forks, so that the child finds what `prepare` left."""
    _held_across.append((unlocked_in_child(lock), prepare))


def reset_in_child(reset: Action) -> Action:
    """A child calls `reset` before it goes on. It serves as a decorator."""
    _resets.append(reset)
    return reset


def _before() -> None:
    for lock, _ in _held_across:
        lock.acquire()
    for _, prepare in _held_across:
        prepare()


def _in_parent() -> None:
    for lock, _ in reversed(_held_across):
        lock.release()


def _in_child() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # As `threading` and `logging` do to theirs.
    for reset in _resets:
        reset()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
