"""The options of a block, checked once."""

import inspect
import operator
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from npufuse.backends.devices import BACKENDS, host
from npufuse.choices import choose, switch
from npufuse.lower import foreach, registry


@dataclass(frozen=True, eq=False)
class Options:
    """Equal options are one object, so that a signature's key hashes them by identity."""

    backend: str
    level: int
    min_numel: int | None
    disable_ops: frozenset[str]
    only_ops: frozenset[str] | None
    verify: bool
    dump_dir: Path | None
    compile: str
    synchronize: bool
    source_lines: bool
    poison: bool
    cube: bool

    def allows(self, name: str) -> bool:
        """An op's name also stands for its in-place and foreach forms."""
        member = name.removeprefix(foreach.PREFIX)
        names = {name, member, registry.functional_name(name), registry.functional_name(member)}
        return names.isdisjoint(self.disable_ops) and (self.only_ops is None or not names.isdisjoint(self.only_ops))

    @cached_property
    def host_min_numel(self) -> int:
        return host(self.backend).backend.min_numel if self.min_numel is None else self.min_numel


_intern = lru_cache(maxsize=64)(Options)


def parse(given: dict[str, Any]) -> Options:
    """Raises `ValueError` for a value that is not one of an option's choices."""
    level, min_numel, only_ops, dump_dir = (given[name] for name in ("level", "min_numel", "only_ops", "dump_dir"))
    return _intern(
        choose("backend", given["backend"], BACKENDS),
        int(choose("level", level, ("1", "2", "O1", "O2"))[-1]),
        None if min_numel is None else _count("min_numel", min_numel),
        _op_names("disable_ops", given["disable_ops"] or ()),
        None if only_ops is None else _op_names("only_ops", only_ops),
        switch("verify", given["verify"]),
        None if dump_dir is None else _folder("dump_dir", dump_dir),
        choose("compile", given["compile"], ("blocking", "background")),
        *[switch(name, given[name]) for name in ("synchronize", "source_lines", "poison", "cube")],
    )


def _count(what: str, value: Any) -> int:
    try:
        count = int(value) if isinstance(value, str) or value == int(value) else operator.index(value)
    except (TypeError, ValueError, OverflowError):
        count = -1
    if count < 0:
        raise ValueError(f"{what} cannot be {value!r}. It is a number of elements, 0 or more, or None for the default.")
    return count


def _folder(what: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError(f"{what} cannot be {value!r}. It is the path of a folder, or None.")
    folder = Path(value).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"{what} cannot be {value!r}: {error}") from error
    return folder


def _op_names(what: str, value: Any) -> frozenset[str]:
    """Takes names, torch's ops and functions, or one string with commas. A namespace and an overload are dropped."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) and not callable(value) else [value]
    texts = [item.__name__ if inspect.isroutine(item) else str(item) for item in items]
    words = [word for text in texts for word in re.split(r"[\s,]+", text) if word]
    if not words:
        return frozenset()
    known = sorted({*registry.names(), *registry.ALIASES})
    names = set()
    for word in words:
        parts = re.split(r"::|\.", word.lower().removeprefix("torch.").removeprefix("ops."))
        name = parts[1] if len(parts) > 1 and parts[0] not in known else parts[0]
        prefix = foreach.PREFIX if name.startswith(foreach.PREFIX) else ""
        choices = sorted(foreach.names()) if prefix else known
        name = choose(f"An op in {what}", name, choices)
        names.add(registry.ALIASES.get(name, name))
    return frozenset(names)
