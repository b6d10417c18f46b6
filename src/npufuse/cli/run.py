"""Runs an unmodified script inside one block."""

import os
import runpy
import sys
from pathlib import Path
from typing import Any

from npufuse.api import fusion
from npufuse.cli import UsageError
from npufuse.report import Report


def main(script: list[str], **options: Any) -> int:
    path = Path(script[0])
    if not path.exists():
        raise UsageError(f"there is no script at {path}")
    try:
        block = fusion(**options)
    except ValueError as error:
        raise UsageError(error) from None
    # As `python script.py` would have them.
    sys.argv, sys.path[0] = script, str(path.resolve().parent)
    report = Report()
    try:
        with block as report:
            runpy.run_path(script[0], run_name="__main__")
    finally:
        rank = f"[rank {os.environ['RANK']}] " if "RANK" in os.environ else ""
        sys.stdout.flush()
        sys.stderr.write(f"{rank}{report}\n")
    return 0
