"""Reads a value as people type it, or refuses it by name."""

import difflib
import os
import textwrap
from collections.abc import Collection

_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def choose(what: str, value: object, choices: Collection[str]) -> str:
    """The choice that `value` spells, whatever its case and the spaces around it."""
    text = str(value).strip().lower()
    for choice in choices:
        if choice.lower() == text:
            return choice
    nearest = difflib.get_close_matches(text, choices, n=1, cutoff=0.4)
    hint = f" Did you mean {nearest[0]!r}?" if nearest and isinstance(value, str) else ""
    raise ValueError(textwrap.fill(f"{what} cannot be {value!r}.{hint} The choices are: {', '.join(choices)}.", 120))


def switch(what: str, value: object) -> bool:
    return value if isinstance(value, bool) else choose(what, value, _YES + _NO) in _YES


def environment_switch(variable: str) -> bool:
    """False if the variable is unset or blank."""
    text = os.environ.get(variable, "")
    return bool(text.strip()) and switch(variable, text)
