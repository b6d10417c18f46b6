"""npufuse runs unmodified eager PyTorch as a few generated kernels: `with npufuse.fusion(): ...`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from npufuse import formula
from npufuse.version import __version__

if TYPE_CHECKING:
    from npufuse.api import eager, flush, fusion
    from npufuse.api.extension import pointwise
    from npufuse.comparison import Comparison, compare
    from npufuse.frontend.fx.accelerate import register_with_accelerate
    from npufuse.frontend.fx.backend import compiled_report
    from npufuse.ops.named import mul_add, swiglu
    from npufuse.refusal import Aside, Flush, Refusal
    from npufuse.report import Report
    from npufuse.runtime.verify import VerificationError

__all__ = [
    "Aside", "Comparison", "Flush", "Refusal", "Report", "VerificationError", "__version__", "compare",
    "compiled_report", "eager", "flush", "formula", "fusion", "mul_add", "pointwise", "register_with_accelerate",
    "swiglu",
]  # fmt: skip

# Pytest loads this package in every run, and `doctor` must work where torch cannot be imported, so names load on use.
_HOMES = {
    "eager": "api",
    "flush": "api",
    "fusion": "api",
    "compare": "comparison",
    "Comparison": "comparison",
    "compiled_report": "frontend.fx.backend",
    "register_with_accelerate": "frontend.fx.accelerate",
    "pointwise": "api.extension",
    "VerificationError": "runtime.verify",
    "mul_add": "ops.named",
    "swiglu": "ops.named",
    "Aside": "refusal",
    "Flush": "refusal",
    "Refusal": "refusal",
    "Report": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'npufuse' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"npufuse.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
