"""Runs an unmodified script or module inside one block."""

import os
import sys
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from npufuse.api import fusion
from npufuse.choices import environment_switch
from npufuse.cli import UsageError
from npufuse.report import Report


def main(script: list[str], is_module: bool = False, **options: Any) -> int:
    if not is_module and not Path(script[0]).is_file():
        raise UsageError(f"there is no script at {Path(script[0])}")
    try:
        block = fusion(**options)
        environment_switch("NPUFUSE_DISABLE")
    except ValueError as error:
        raise UsageError(error) from None
    report = Report()
    try:
        with block as report:
            # `runpy` would take the module away again before exit handlers run.
            module, code = _find_module(script) if is_module else _read_script(script)
            sys.modules["__main__"] = module
            exec(code, vars(module))
    finally:
        if not isinstance(sys.exception(), UsageError):
            rank = f"[rank {os.environ['RANK']}] " if "RANK" in os.environ else ""
            sys.stdout.flush()
            sys.stderr.write(f"{rank}{report}\n")
    return 0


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
