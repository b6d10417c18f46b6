"""Says what npufuse needs of this machine, what is there, and how to mend what is not."""

import platform
import tempfile
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Literal

from npufuse.backends import cache
from npufuse.backends.ascend.device.installation import Finding, describe, find
from npufuse.backends.compiler import HostCompiler
from npufuse.cli.cache import summary
from npufuse.version import __version__


def main(selftest: bool) -> int:
    """Fails if not even CPU tensors can be fused, or if the self-test fails."""
    print(f"npufuse {__version__}, Python {platform.python_version()}, {platform.platform()}")
    torch = find("torch", _torch)
    host = [torch, find("C compiler", lambda: _compiler("CC", "cc", ".c")), find("kernel cache", _cache)]
    if torch.found:
        host.append(find("storage guard", _guard))
    _print("For CPU tensors", host)
    _print('For backend="ascend-sim"', [find("C++ compiler", lambda: _compiler("CXX", "c++", ".cpp"))])
    _print("For NPU tensors", describe())
    is_healthy = all(finding.found for finding in host)
    if selftest and torch.found:
        is_healthy &= import_module("npufuse.cli.selftest").run()
    return int(not is_healthy)


def _print(title: str, findings: Iterable[Finding]) -> None:
    print(f"{title}:")
    for name, found, advice in findings:
        print(f"  {'ok' if found else 'MISSING':8}{name}: {found or advice}")


def _torch() -> str:
    try:
        torch = import_module("torch")
    except Exception as error:
        if "torch_npu" in str(error):
            mend = "torch_npu needs CANN: source its set_env.sh, or uninstall torch-npu"
        else:
            mend = "reinstall torch"
        raise ImportError(f"`import torch` fails ({error}); {mend}") from error
    return f"{torch.__version__}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"


def _compiler(variable: str, default: str, suffix: Literal[".c", ".cpp"]) -> str:
    """Builds and loads an empty library, and gives the compiler's version."""
    with tempfile.TemporaryDirectory() as empty:
        return HostCompiler(variable, default, (), Path(empty)).version(suffix)


def _guard() -> str:
    if fault := import_module("npufuse.api.scope").why_unguarded():
        raise OSError(f"{fault}. Blocks run as plain PyTorch")
    return "passes its self-test"


def _cache() -> str:
    try:
        cache.require_usable()
    except OSError as error:
        raise OSError(f"{cache.directory()}: {error}; set NPUFUSE_CACHE_DIR to a private, writable folder") from error
    return summary()
