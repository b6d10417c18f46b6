"""Reads a value as people type it, or refuses it by name."""

import difflib
import os
import textwrap
from collections.abc import Collection

_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_MOST_LISTED = 20
# Every block reads two variables that are usually unset, and `os.environ` takes microseconds to say so.
_ENVIRONMENT: dict[bytes, bytes] = vars(os.environ)["_data"]


def choose(what: str, value: object, choices: Collection[str], listed_in: str = "") -> str:
    """The choice that `value` spells, whatever its case and the spaces around it.

    listed_in: where to look the choices up, if they are too many for a message.
    """
    text = str(value).strip().lower()
    for choice in choices:
        if choice.lower() == text:
            return choice
    is_short = len(choices) <= _MOST_LISTED or not listed_in
    nearest = difflib.get_close_matches(text, choices, n=1 if is_short else 3, cutoff=0.4 if is_short else 0.7)
    hint = f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest and isinstance(value, str) else ""
    rest = f"The choices are: {', '.join(choices)}." if is_short else f"The choices are listed in {listed_in}."
    raise ValueError(textwrap.fill(f"{what} cannot be {value!r}.{hint} {rest}", 120))


def switch(what: str, value: object) -> bool:
    return value if isinstance(value, bool) else choose(what, value, _YES + _NO) in _YES


def environment_switch(variable: str) -> bool:
    """False if the variable is unset or blank."""
    text = _ENVIRONMENT.get(variable.encode())
    return text is not None and bool(text.strip()) and switch(variable, os.fsdecode(text))
