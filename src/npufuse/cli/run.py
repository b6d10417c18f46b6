"""Runs an unmodified script inside one block."""

import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from npufuse.api import fusion
from npufuse.choices import environment_switch
from npufuse.cli import UsageError
from npufuse.report import Report


def main(script: list[str], **options: Any) -> int:
    path = Path(script[0])
    if not path.is_file():
        raise UsageError(f"there is no script at {path}")
    try:
        block = fusion(**options)
        environment_switch("NPUFUSE_DISABLE")
    except ValueError as error:
        raise UsageError(error) from None
    # As `python script.py` would have them. `runpy` would take the module away again before exit handlers run.
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(path.absolute())
    sys.argv, sys.path[0] = script, str(path.resolve().parent)
    report = Report()
    try:
        with block as report:
            exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    finally:
        rank = f"[rank {os.environ['RANK']}] " if "RANK" in os.environ else ""
        sys.stdout.flush()
        sys.stderr.write(f"{rank}{report}\n")
    return 0
