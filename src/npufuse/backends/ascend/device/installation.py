"""What the NPU path needs of a machine, and what this machine has."""

import importlib
import re
from collections.abc import Callable
from typing import NamedTuple

from npufuse.backends.ascend.device import acl

OLDEST_CANN = (8, 5)
LIGHT_HEADER_CANN = (9, 0)
CUBE_CANN = (9, 1)  # Before it, a kernel for both kinds of core may expect a hidden argument.

_ATLAS_A2_OR_A3 = re.compile(r"Ascend910(B\d|_93\d\d).*")  # A bare "Ascend910B" is a first-generation chip.
_INSTALL_CANN = "install the CANN toolkit, 8.5 or newer, and source its set_env.sh"


class Finding(NamedTuple):
    name: str
    found: str | None  # None if it is missing or unusable.
    advice: str  # What is wrong and how to mend it, or empty.


class Installation(NamedTuple):
    torch_npu: Finding
    cann: Finding
    compiler: Finding  # Without it, only cached kernels run.
    chip: Finding
    cube: Finding  # Only that option needs it.


def describe() -> Installation:
    """One finding for each thing that kernels on an NPU need. Imports torch_npu if it is there, and never raises."""
    return Installation(
        find("torch_npu", _torch_npu, "install CANN, then the torch-npu release that matches your torch"),
        find("CANN", _cann, _INSTALL_CANN),
        find("Ascend C compiler", _compiler, _INSTALL_CANN),
        find("chip", _chip, "kernels need an Atlas A2 or A3 that `npu-smi info` lists"),
        find("cube=True", _cube, "nothing else needs that"),
    )


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def find(name: str, probe: Callable[[], str], mend: str = "") -> Finding:
    """`mend` is for a probe whose errors do not say what to do."""
    try:
        return Finding(name, probe(), "")
    except Exception as error:  # Importing a torch_npu that does not match its torch or CANN can raise anything.
        return Finding(name, None, f"{error}; {mend}" if mend else str(error))


def _torch_npu() -> str:
    return str(importlib.import_module("torch_npu").__version__)


def _version(package: str) -> str:
    version: str = importlib.import_module("torch_npu").utils.get_cann_version(package)
    if not version:
        raise LookupError(f"no {package} version is recorded under ASCEND_HOME_PATH")
    return version


def _cann() -> str:
    acl.runtime()
    version = _version("CANN")
    if release(version) < OLDEST_CANN:
        raise LookupError(f"version {version} is too old")
    return version


def _compiler() -> str:
    """The version must be asked for: without the compiler's package, CANN 8.5 and 9.0 crash at the first compile."""
    acl.compiler()
    return _version("COMPILER")


def _cube() -> str:
    if release(version := _cann()) < CUBE_CANN:
        raise LookupError(f"it needs CANN 9.1, and this is {version}")
    return "available"


def _chip() -> str:
    name = acl.chip_name()
    if not _ATLAS_A2_OR_A3.fullmatch(name):
        raise LookupError(f"{name} is not supported")
    return name
