"""Runs an unmodified script or module inside one block."""

import json
import os
import signal
import sys
from contextlib import suppress
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from time import perf_counter
from types import CodeType, ModuleType
from typing import Any

from npufuse.api import fusion
from npufuse.choices import environment_switch
from npufuse.cli import UsageError, output_file
from npufuse.cli.termination import before_termination
from npufuse.peak_memory import process_peaks
from npufuse.report import Report, duration


def main(script: list[str], is_module: bool = False, json_file: str | None = None, **options: Any) -> int:
    if not is_module and not Path(script[0]).is_file():
        raise UsageError(f"there is no script at {Path(script[0])}")
    try:
        block = fusion(**options)
        is_off = environment_switch("NPUFUSE_DISABLE") or options.get("enabled") is False
    except ValueError as error:
        raise UsageError(error) from None
    job = _Job(json_file, is_off)
    with before_termination(job.publish):
        try:
            with block as job.report:
                # `runpy` would take the module away again before exit handlers run.
                module, code = _find_module(script) if is_module else _read_script(script)
                sys.modules["__main__"] = module
                exec(code, vars(module))
        finally:
            if not isinstance(sys.exception(), UsageError):
                for stream in (sys.stdout, sys.stderr):
                    with suppress(AttributeError, OSError, ValueError):  # The script has closed or replaced it.
                        stream.flush()
                job.publish()
    return 0


class _Job:
    def __init__(self, json_file: str | None, is_off: bool) -> None:
        rank = os.environ.get("RANK", "")
        self._prefix = f"[rank {rank}] " if rank else ""
        if json_file is not None and rank.isdigit() and int(rank):
            stem, suffix = os.path.splitext(json_file)
            json_file = f"{stem}.rank{rank}{suffix}"
        self._path = None if json_file is None else output_file(json_file)
        self._is_off, self._pid, self._start = is_off, os.getpid(), perf_counter()
        self.report = Report()

    def publish(self, ended_by: signal.Signals | None = None) -> None:
        """It raises no `OSError`, since that would change the script's exit status."""
        if os.getpid() != self._pid:  # A child that the script forked.
            return
        report = Report(seconds=self.report.seconds or perf_counter() - self._start)
        report.include(self.report)
        summary = f"npufuse: switched off. The script took {duration(report.seconds)}" if self._is_off else report
        text = f"{self._prefix}{summary}\n"
        if ended_by:
            text += f"{self._prefix}npufuse: the job was ended by {ended_by.name}\n"
        if self._path:
            figures = report.to_dict() | process_peaks() | {"signal": ended_by and ended_by.name}
            try:
                self._path.write_text(json.dumps(figures, indent=1) + "\n")
            except OSError as error:
                text += f"npufuse: cannot write the report: {error}\n"
        with suppress(OSError):
            os.write(2, text.encode(errors="replace"))  # A signal may have interrupted a write to `sys.stderr`.


def _read_script(script: list[str]) -> tuple[ModuleType, CodeType]:
    """As `python script.py` would have it."""
    path, module = Path(script[0]), ModuleType("__main__")
    module.__file__ = str(path.absolute())
    sys.argv, sys.path[0] = script, str(path.resolve().parent)
    return module, compile(path.read_bytes(), module.__file__, "exec")


def _find_module(script: list[str]) -> tuple[ModuleType, CodeType]:
    """As `python -m package.module` would have it. Finding it runs its packages' `__init__`."""
    name, sys.argv = script[0], ["-m", *script[1:]]
    try:
        spec: Any = find_spec(name) if name and not name.startswith(".") else None
        if spec and spec.submodule_search_locations is not None:
            spec = find_spec(name := f"{name}.__main__")
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # One of its own imports failed.
            raise
        spec = None
    code = spec and spec.loader.get_code(spec.name)
    if not code:
        raise UsageError(f"there is no module {name!r} to run")
    module = module_from_spec(spec)
    module.__name__, sys.argv[0] = "__main__", spec.origin
    return module, code
