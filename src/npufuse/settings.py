"""Each option of `fusion`, once. Its default, check, flag, docstring entry and row in the manual derive from here.

Nothing here imports torch, so that the command line works where torch does not.
"""

import inspect
import operator
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from npufuse.choices import choose, switch

Reader = Callable[[str, Any], Any]  # From an option's name and its value as typed. It raises `ValueError`.


def _level(what: str, value: Any) -> int:
    return int(choose(what, value, ("1", "2", "O1", "O2"))[-1])


def _count(what: str, value: Any) -> int | None:
    if value is None:
        return None
    try:
        count = int(value) if isinstance(value, str) or value == int(value) else operator.index(value)
    except (TypeError, ValueError, OverflowError):
        count = -1
    if count < 0:
        raise ValueError(f"{what} cannot be {value!r}. It is a number of elements, 0 or more, or None for the default.")
    return count


def _folder(what: str, value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError(f"{what} cannot be {value!r}. It is the path of a folder, or None.")
    try:
        folder = Path(value).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError, TypeError, ValueError) as error:  # Also an unknown `~user`, bytes, or a NUL.
        raise ValueError(f"{what} cannot be {value!r}: {error}") from None
    return folder


def _words(what: str, value: Any) -> frozenset[str]:
    """Takes names, torch's ops and functions, or one string with commas."""
    if value is None or value is False:
        return frozenset()
    items = value if isinstance(value, Iterable) and not isinstance(value, str) and not callable(value) else [value]
    try:
        texts = [item.__name__ if inspect.isroutine(item) or inspect.isclass(item) else str(item) for item in items]
    except TypeError:  # A tensor with no axes claims to be iterable.
        raise ValueError(f"{what} cannot be {value!r}. It holds the names of ops.") from None
    return frozenset(word for text in texts for word in re.split(r"[\s,]+", text) if word)


def _words_or_none(what: str, value: Any) -> frozenset[str] | None:
    return None if value is None else _words(what, value)


def _option(default: Any, read: Reader, meaning: str) -> Any:
    return field(default=read("", default), metadata={"typed": default, "read": read, "meaning": meaning})


@dataclass(frozen=True, eq=False)
class Settings:
    enabled: bool = _option(True, switch, "`False` makes the block or the decorator do nothing.")
    backend: str = _option(
        "auto",
        partial(choose, choices=("auto", "ascend-sim")),
        '`"auto"` runs NPU tensors as Ascend C and CPU tensors as vector C, and other devices pass through.'
        ' `"ascend-sim"` runs CPU tensors as Ascend C, on a simulator.',
    )
    level: int = _option(2, _level, "`1` fuses only pointwise ops on contiguous tensors, and `2` everything.")
    min_numel: int | None = _option(
        None,
        _count,
        "A smaller op that touches nothing pending runs eagerly. A matrix product's size is that of its result."
        " Any number also keeps npufuse from stepping aside. `None` lets it judge what pays.",
    )
    disable_ops: frozenset[str] = _option(
        (),
        _words,
        'Ops to leave to PyTorch, as a list or with commas. `"add"` covers `add_` and `_foreach_add` too, `"add_"`'
        ' only the in-place forms, and `"softmax"` its backward as well.',
    )
    only_ops: frozenset[str] | None = _option(
        None, _words_or_none, "The only ops to fuse, named as in `disable_ops`. An op in both is disabled."
    )
    recompute: bool = _option(
        True, switch, "Keeps no result for the backward pass that this can compute again cheaply. `False` keeps all."
    )
    verify: bool = _option(
        False, switch, "Checks every flush against eager, and raises `VerificationError` at the first difference."
    )
    dump_dir: Path | None = _option(  # noqa: RUF009
        None, _folder, "A folder for each distinct graph, its kernels' IR and their source."
    )
    compile: str = _option(
        "blocking",
        partial(choose, choices=("blocking", "background")),
        '`"blocking"` waits for new kernels. `"background"` runs their ops eagerly until they are built, but still'
        " waits under `verify` or `torch.use_deterministic_algorithms(True)`.",
    )
    synchronize: bool = _option(False, switch, "Waits for the device after each launch.")
    source_lines: bool = _option(False, switch, "Adds the line of your program to each entry of the report.")
    poison: bool = _option(
        False, switch, "Fills each CPU result with NaN until it is computed, so that a read that npufuse misses shows."
    )
    cube: bool = _option(
        False,
        switch,
        "On Ascend, runs a 16-bit matrix product and its epilogue as one kernel. It has never run on hardware.",
    )


class Option(NamedTuple):
    name: str
    default: Any  # As a user would type it.
    read: Reader
    meaning: str  # In Markdown.

    @property
    def flag(self) -> str:
        """A switch's flag departs from its default."""
        return f"--{'no-' if self.default is True else ''}{self.name.replace('_', '-')}"

    @property
    def row(self) -> str:
        """Its line in the manual's table."""
        default = repr(self.default).replace("'", '"')
        return f"| `{self.name}` | `{default}` | {self.meaning} |"


OPTIONS = {each.name: Option(each.name, *each.metadata.values()) for each in fields(Settings)}
