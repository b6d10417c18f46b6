"""Points a warning at the line that it would name in eager.

Torch's warnings name the innermost Python frame, which under a guard or the mode is one of ours.
"""

import os
import sys
import warnings
from types import FrameType

from npufuse.guards.patches import Function

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def shows_warning(original: Function) -> Function:
    def guarded(message: warnings.WarningMessage) -> None:
        frame: FrameType | None = sys._getframe() if message.filename.startswith(_PACKAGE) else None
        while frame and frame.f_code.co_filename != message.filename:
            frame = frame.f_back
        if frame:  # That it has been shown for our line must not hide it from the program's other lines.
            frame.f_globals.pop("__warningregistry__", None)
        while frame and frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        if frame is None:
            return original(message)
        place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "<string>")
        shown = frame.f_globals.setdefault("__warningregistry__", {})
        return warnings.warn_explicit(message.message, message.category, *place, shown, source=message.source)

    return guarded
