"""Finds the line of the user's program that is running."""

import os
import sys
from types import FrameType

_LIBRARIES = frozenset({"torch", "torch_npu", "npufuse", "contextlib", "threading"})


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def user_line() -> str | None:
    """The innermost frame outside torch, as `file:line`. The autograd engine's own threads have none."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and package_of(frame) in _LIBRARIES:
        frame = frame.f_back
    return frame and f"{os.path.join(*frame.f_code.co_filename.split(os.sep)[-2:])}:{frame.f_lineno}"
