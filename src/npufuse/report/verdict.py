"""Judges from a block's times whether fusing paid, and what is most worth doing next."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npufuse.refusal import Aside, Flush, Refusal

LEAST_SHARE = 0.05  # Of the block's time. Anything smaller is worth no advice, and is within the estimate's error.
MOST_ADVICE = 2

Seconds = Counter[tuple[str | None, Refusal | Flush | Aside]]  # By the name of an op or a part, and reason.


class Shares(NamedTuple):
    """A block's wall time, in seconds."""

    kernels: float
    vendor: float
    pytorch: float
    aside: float
    overhead: float
    compiling: float
    rest: float


LABELS = {
    "kernels": "generated kernels",
    "vendor": "vendor ops: matrix products, convolutions, attention",
    "pytorch": "other ops left to PyTorch",
    "aside": "plain PyTorch, where npufuse stepped aside",
    "overhead": "npufuse's overhead: capture (estimated) and planning",
    "compiling": "compiling and loading kernels",
    "rest": "the rest: Python, autograd, imports, I/O",
}

_COMPILE_IT = 'torch.compile(model, backend="npufuse"), which runs no Python per op'
_TOO_SMALL = f"For small ops, use a larger batch, or try {_COMPILE_IT}."
_VENDOR = "No fusion speeds those up. Lower precision (torch.autocast) can, and so can more rows in each product."
_REMEDIES: dict[Refusal | Flush | Aside, str] = {
    Aside.REQUESTED: "Try it without, if its tensors are large.",
    Refusal.TOO_SMALL: _TOO_SMALL,
    Refusal.UNSUPPORTED_OP: "Write it with ops that fuse (docs/ops.md), or declare it with npufuse.pointwise.",
    Refusal.FUSED_OPTIMIZER: "Leave it as it is.",
    Refusal.DISABLED: "Let it fuse.",
    Refusal.LEVEL: "Use level=2.",
    Refusal.NOT_CONTIGUOUS: "Use level=2.",
    Refusal.INNER_STRIDE: "Make its operands contiguous once, ahead of the loop.",
    Refusal.SHARED_MEMORY: "Clone its tensors once, ahead of the loop.",
    Refusal.OTHER_MODE: "Open the block outside that mode.",
    Refusal.BUILD_FAILED: "Run `python -m npufuse doctor`.",
    Refusal.CHIP: "Run `python -m npufuse doctor`.",
    Refusal.NEW_SIZES: "Pad to a few sizes, so that each comes again.",
    Refusal.STILL_BUILDING: "The next run finds the kernels in the cache.",
}


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


def judge(shares: Shares, replaced: Sequence[float], doubt: float) -> str:
    """replaced: estimates of the seconds of the eager kernels that ours replaced. Empty if ours were not timed.

    doubt: the seconds of the `rest` that may be overhead too.
    """
    if not replaced:
        return (
            "None on speed. These are the host's times, and the kernels ran on the simulator or were not waited for."
            " On an NPU, npufuse.compare measures it."
        )
    running = max(sum(shares) - shares.compiling, 1e-9)
    speeds = [(running - shares.kernels - shares.overhead + seconds) / running for seconds in replaced]
    outcome = _outcome(min(speeds) - doubt / running, max(speeds))
    if shares.compiling >= LEAST_SHARE * sum(shares):
        outcome += f", apart from {duration(shares.compiling)} of waiting for kernels"
    cost = f"for {duration(shares.overhead)} of overhead"
    if shares.kernels:
        eager = _span(duration(min(replaced)), duration(max(replaced)))
        balance = f"Kernels did in {duration(shares.kernels)} what takes eager an estimated {eager}"
        return f"{outcome}. {balance}, {cost}. npufuse.compare measures it."
    if shares.aside:
        return f"{outcome}. npufuse stepped aside for {shares.aside / sum(shares):.0%} of the time, {cost}."
    return f"{outcome}. Nothing was worth fusing, {cost}."


def _outcome(low: float, high: float) -> str:
    may_lose, may_win = low < 1 - LEAST_SHARE, high > 1 + LEAST_SHARE
    if not (may_lose or may_win):
        return "About eager's speed"
    if low > 1 + LEAST_SHARE:
        words = "Probably faster than eager"
    elif high < 1 - LEAST_SHARE:
        words = "Probably slower than eager"
    elif may_lose and may_win:
        words = "Unclear whether it beats eager"
    else:
        words = f"About eager's speed or {'slower' if may_lose else 'faster'}"
    return f"{words} (roughly {_span(f'{max(low, 0):.1f}x', f'{high:.1f}x')} its speed)"


def _span(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def advise(shares: Shares, seconds: Seconds, compiles: int) -> list[str]:
    """The remedies for the largest shares of time."""
    total = sum(shares)
    ranked = sorted(_candidates(shares, seconds, compiles), reverse=True)[:MOST_ADVICE]
    return [f"{taken / total:.0%} {text}" for taken, text in ranked if taken >= LEAST_SHARE * total > 0]


def _candidates(shares: Shares, seconds: Seconds, compiles: int) -> Iterator[tuple[float, str]]:
    yield from _unfusable(shares, _names(seconds, Aside.SMALL_OPS))
    if compiles:
        yield shares.compiling, 'went to compiling. Later runs use the cache, and compile="background" does not wait.'
    unseen = " or with the mode off" if any(isinstance(r, Aside) and not s for (_, r), s in seconds.items()) else ""
    yield shares.rest, f"passed outside torch's ops{unseen}. To judge the hot loop, put a block around it alone."

    flushes = Counter({cause: taken for cause, taken in seconds.items() if isinstance(cause[1], Flush)})
    (op, reason), taken = (flushes.most_common(1) or [((None, Flush.BLOCK), 0)])[0]
    if taken > shares.overhead / 4 and reason in (Flush.HOST_READ, Flush.REQUESTED):
        remedy = f"Each {op or 'read or flush()'} runs the queue, so do that less often."
    else:
        remedy = f"Use the default options, put npufuse.eager() around code with small tensors, or try {_COMPILE_IT}."
    yield shares.overhead, f"was npufuse's overhead. {remedy}"

    for reason in dict.fromkeys(reason for _, reason in seconds):
        if isinstance(reason, Refusal) or reason is Aside.REQUESTED:
            names = _names(seconds, reason)
            yield names.total(), f"went to {_first(names)}, unfused: {reason}. {_REMEDIES.get(reason, '')}".rstrip()


def _unfusable(shares: Shares, parts: Counter[str | None]) -> Iterator[tuple[float, str]]:
    """Nothing is timed in a part that has stepped aside, so the ops that were timed must say what it is bound by."""
    timed = shares.vendor + shares.kernels + shares.pytorch
    vendor = "matrix products, convolutions and attention"
    is_large = parts.total() >= LEAST_SHARE * sum(shares)
    if is_large and shares.vendor > timed / 2:
        seen = f"Those took {shares.vendor / timed:.0%} of the time of the ops that npufuse saw."
        yield shares.vendor + parts.total(), f"went to {_first(parts)}, unfused, and to {vendor}. {seen} {_VENDOR}"
        return
    yield shares.vendor, f"went to {vendor}. {_VENDOR}"
    if is_large:
        yield parts.total(), f"went to {_first(parts)}, where fusing would not pay. {_TOO_SMALL}"


def _names(seconds: Seconds, reason: Refusal | Aside) -> Counter[str | None]:
    return Counter({name: taken for (name, other), taken in seconds.items() if other is reason})


def _first(names: Counter[str | None]) -> str:
    return f"{names.most_common(1)[0][0]}{f' and {len(names) - 1} more' if len(names) > 1 else ''}"
