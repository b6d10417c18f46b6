"""Runs each call of a function in a block."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from npufuse.report import Report


def decorate(function: Callable[..., Any], block: AbstractContextManager[Report]) -> Any:
    total = Report()

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        report = Report()
        try:
            with block as report:
                return function(*args, **kwargs)
        finally:
            total.add(report)

    fused.report = total  # type: ignore[attr-defined]
    return fused
