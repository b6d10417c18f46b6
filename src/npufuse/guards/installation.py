"""Keeps the guards in place while any thread has a block that needs them."""

import sys
import threading
from collections.abc import Iterator
from functools import partial, reduce
from importlib import import_module
from importlib.machinery import SourceFileLoader
from typing import Any

from npufuse import forks
from npufuse.backends.devices import ACCELERATORS
from npufuse.frontend.mode import foreign
from npufuse.guards import integer_reads, rules
from npufuse.guards.patches import Function, Patches, Target
from npufuse.guards.table import TABLE
from npufuse.refusal import Flush

_ACCELERATORS = {accelerator.package: accelerator for accelerator in ACCELERATORS.values()}


def _targets_in(module: str) -> Iterator[Target]:
    if sys.modules.get(module) is None:  # That is how a program forbids an import.
        return
    imported = import_module(module)  # It waits if another thread is still running the module's body.
    if module in _ACCELERATORS:
        for owner, name in _ACCELERATORS[module].driver.flush_points():
            yield owner, name, partial(rules.flushes, Flush.STREAM)
    for rule, path, names in TABLE:
        home, _, inner = path.partition(":")
        if home == module:
            owner = reduce(getattr, inner.split(), imported)
            yield from [(owner, name, rule) for name in names.split() if hasattr(owner, name)]


class Installation:
    def __init__(self) -> None:
        self._lock = forks.unlocked_in_child(threading.RLock())
        self._users = 0
        self.patches = Patches()
        # A module is never imported just to be guarded: its rows wait until the program imports it.
        self.awaited = {*_ACCELERATORS, *(path.partition(":")[0] for _, path, _ in TABLE)}
        self.add([(SourceFileLoader, "exec_module", self._imports)])

    def add(self, targets: list[Target]) -> None:
        """Guards more than the table names."""
        with self._lock:
            self.patches.extend(targets, is_applied=self._users > 0)

    def _imports(self, original: Function) -> Function:
        def guarded(loader: Any, module: Any) -> None:
            original(loader, module)
            if (name := getattr(module, "__name__", None)) in self.awaited:
                self._extend(name)

        return guarded

    def _extend(self, module: str) -> None:
        targets = list(_targets_in(module))  # It may wait for an import, so it is called without the lock.
        with self._lock:
            if module in self.awaited:
                self.awaited.remove(module)
                self.add(targets)

    def install(self) -> None:
        for module in sys.modules.keys() & self.awaited:
            self._extend(module)
        with self._lock:
            if not self._users:
                integer_reads.register()
                self.patches.apply()
            self._users += 1

    def uninstall(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self.patches.revert()
                foreign.forget_block()

    def reset(self) -> None:
        self._users = 1
        self.uninstall()


installation = Installation()
add, install, uninstall = installation.add, installation.install, installation.uninstall
forks.reset_in_child(installation.reset)
