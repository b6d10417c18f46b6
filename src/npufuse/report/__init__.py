"""What a block fused, what it left to PyTorch, and why."""

import re
import textwrap
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, NamedTuple

from npufuse.refusal import Aside, Flush, Refusal
from npufuse.report.advice import COMPILING, LEAST_SHARE, advise

ROWS = 5  # Of each ranking that is printed.
WIDTH = 116
# An op that the vendor's library runs, in a block or not. Those that were graph nodes are in `vendor_seconds` instead.
_VENDOR_OP = re.compile(r"\w+\.(\w*(mm|mv|matmul|linear|convolution|attention|rnn|lstm)(_\w*)?|conv\w*d|v?dot)\.\w+")
_FREQUENT_READS = 10  # From this many on, their time is not just that of planning the first flush,
_OPS_PER_READ = 8  # and with fewer ops than this between them, they keep ops from fusing.


class Shares(NamedTuple):
    """A block's wall time, in seconds."""

    kernels: float
    vendor: float
    pytorch: float
    aside: float
    overhead: float
    compiling: float
    rest: float


_LABELS = {
    "kernels": "generated kernels",
    "vendor": "vendor ops: matrix products, convolutions, attention",
    "pytorch": "other ops left to PyTorch",
    "aside": "plain PyTorch, where npufuse stepped aside",
    "overhead": "npufuse's planning and flushing",
    "compiling": "compiling and loading kernels",
    "rest": "the rest: Python, autograd, capturing ops, imports, I/O",
}


@dataclass(slots=True)
class Cost:
    count: int = 0
    seconds: float = 0.0


class Cause(NamedTuple):
    op: str | None  # The op left to PyTorch, the op that caused a flush if one did, or the part that ran with no mode.
    reason: Refusal | Flush | Aside
    line: str | None  # The user's source line, if `source_lines` is on.


@dataclass(slots=True)
class Report:
    """Counts and host times within one block, nested blocks included. Fused ops are counted when they are flushed.

    No second is charged twice, but for `seconds`, which holds them all.
    """

    ops_fused: int = 0  # Calls served by generated kernels, or dropped as dead.
    ops_eager: int = 0  # Calls that computed or copied data in PyTorch's own kernels.
    gemms: int = 0  # Those of the eager calls that were matrix products run as graph nodes.
    launches: int = 0
    compiles: int = 0  # A hit in the disk cache is not a compile.
    compile_seconds: float = 0.0  # How long the program waited for kernels to be built or loaded.
    bytes_saved: int = 0  # What the fused ops would have read and written one by one, less what their kernels did.
    costs: dict[tuple[Any, ...], Cost] = field(default_factory=dict, repr=False)  # By `Cause`.
    bytes_moved: int = 0  # What the generated kernels read and wrote.
    seconds: float = 0.0  # From the block's start to its end. It is 0 while the block is open.
    kernel_seconds: float = 0.0  # In generated kernels.
    vendor_seconds: float = 0.0  # In the vendor's kernels, run as graph nodes.
    capture_seconds: float = 0.0  # What having the mode on added to its ops, by the cost model.
    modelled_seconds: float = 0.0  # What the fused ops would have taken in eager, by the backend's cost model.
    times_kernels: bool = True  # False if kernels ran on the simulator, or on a device that was not waited for.
    bytes_not_kept: int = 0  # Of results that were not kept for the backward pass, because it recomputes them.
    # By the name of a part that stepped aside: the slowest op that it left to PyTorch in a trial, and the seconds.
    slowest_ops: dict[str, tuple[str, float]] = field(default_factory=dict, repr=False)

    @property
    def fallbacks(self) -> Counter[tuple[str, Refusal]]:
        """The calls left to PyTorch, by op and reason. Each such member of a partly fused foreach call counts."""
        return self._counts(Refusal, lambda cause: (cause.op, cause.reason))

    @property
    def flushes(self) -> Counter[Flush]:
        """The times that pending calls were run, by reason."""
        return self._counts(Flush, lambda cause: cause.reason)

    @property
    def stepped_aside(self) -> Counter[tuple[str, Aside]]:
        """The calls of the parts that ran with no mode on, by name and reason."""
        return self._counts(Aside, lambda cause: (cause.op, cause.reason))

    @property
    def run_seconds(self) -> float:
        """The time within flushes that is not their own: a flush is charged its length less the growth of this."""
        return self.compile_seconds + self.kernel_seconds + self.vendor_seconds

    @property
    def shares(self) -> Shares:
        """Where the block's time went. They add up to `seconds`, once the block has ended."""
        left = sum(cost.seconds for _, cost in self.entries(Refusal))
        vendor = sum(cost.seconds for cause, cost in self.entries(Refusal) if _is_vendor(cause))
        aside, planning = (sum(cost.seconds for _, cost in self.entries(kind)) for kind in (Aside, Flush))
        nodes = 0.0 if self.gemms else self.vendor_seconds  # With no product among them, they are ordinary ops.
        return Shares(
            kernels=self.kernel_seconds,
            vendor=self.vendor_seconds - nodes + vendor,
            pytorch=left + nodes - vendor,
            aside=aside,
            overhead=planning,
            compiling=self.compile_seconds,
            rest=max(self.seconds - self.run_seconds - left - aside - planning, 0.0),
        )

    @property
    def verdict(self) -> str:
        """How much of the run npufuse had a part in. It names no speed-up, since eager was not run."""
        if not self.seconds:
            return "None, since the report holds no finished block's time."
        if not self.launches:
            found = "Nothing was fused."
        elif self.times_kernels:
            found = f"{self.ops_fused:,} fused ops took {self.kernel_seconds / self.seconds:.0%} of the time."
        else:
            found = "These are the host's times: the kernels ran on the simulator, or were not waited for."
        if aside := self.shares.aside:
            found += f" npufuse stepped aside for {aside / self.seconds:.0%} of the time."
        return f"{found} `npufuse.compare` and `python -m npufuse compare` measure the speed against eager."

    @property
    def advice(self) -> list[str]:
        """Up to two things to do, each of which removes a cause of lost time."""
        seconds: Counter[str] = Counter()
        for cause, cost in self.entries(object):
            if not _is_vendor(cause):
                seconds[cause.reason] += cost.seconds  # type: ignore[assignment]
        if self.compiles:
            seconds[COMPILING] = self.compile_seconds  # type: ignore[assignment]
        if self.flushes[Flush.HOST_READ] < max(_FREQUENT_READS, self.ops_fused / _OPS_PER_READ):
            del seconds[Flush.HOST_READ]
        return advise(seconds, self.seconds) if self.seconds else []

    def charge(self, cause: tuple[Any, ...], seconds: float, count: int = 1) -> None:
        cost = self.costs.get(cause)
        if cost is None:
            self.costs[cause] = Cost(count, seconds)
        else:
            cost.count += count
            cost.seconds += seconds

    def charge_aside(
        self, part: str, reason: Aside, seconds: float, count: int = 1, slowest_op: tuple[str, float] | None = None
    ) -> None:
        self.charge((part, reason, None), seconds, count)
        if slowest_op:
            self.slowest_ops[part] = slowest_op

    def seconds_by_op(self) -> Counter[str]:
        """Of the calls that were left to PyTorch, but for the vendor's."""
        seconds: Counter[str] = Counter()
        for (op, reason, _), cost in list(self.costs.items()):
            if type(reason) is Refusal and not is_vendor_op(op):
                seconds[op] += cost.seconds  # type: ignore[assignment]
        return seconds

    def add(self, other: "Report") -> None:
        """Adds the report of a block that ran before or after this one's."""
        self.seconds += other.seconds
        self.include(other)

    def include(self, inner: "Report") -> None:
        """Adds the report of a block that ran within this one's time. Spelled out, since every block pays for it."""
        self.ops_fused += inner.ops_fused
        self.ops_eager += inner.ops_eager
        self.gemms += inner.gemms
        self.launches += inner.launches
        self.compiles += inner.compiles
        self.compile_seconds += inner.compile_seconds
        self.bytes_saved += inner.bytes_saved
        self.bytes_moved += inner.bytes_moved
        self.bytes_not_kept += inner.bytes_not_kept
        self.kernel_seconds += inner.kernel_seconds
        self.vendor_seconds += inner.vendor_seconds
        self.capture_seconds += inner.capture_seconds
        self.modelled_seconds += inner.modelled_seconds
        self.times_kernels &= inner.times_kernels
        self.slowest_ops |= inner.slowest_ops
        for cause, cost in list(inner.costs.items()):
            self.charge(cause, cost.seconds, cost.count)

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report as plain numbers, strings and lists, the costliest entries first."""
        summary = {"shares": self.shares._asdict(), "verdict": self.verdict, "advice": self.advice}
        return (
            {name: getattr(self, name) for name in _TOTALS}
            | summary
            | {
                name: [
                    {"op": op, "reason": reason.name.lower(), "explanation": str(reason), "line": line}
                    | {"count": cost.count, "seconds": cost.seconds}
                    for (op, reason, line), cost in self.entries(kind)
                ]
                for name, kind in (("fallbacks", Refusal), ("flushes", Flush), ("stepped_aside", Aside))
            }
        )

    def __str__(self) -> str:
        gemms = f" ({self.gemms:,} of them deferred matrix products)" if self.gemms else ""
        lines = [
            f"npufuse: {self.ops_fused:,} ops fused into {self.launches:,} launches, {self.ops_eager:,} eager{gemms}"
        ]
        if self.compiles:
            lines[0] += f"; {self.compiles:,} kernels compiled"
        if self.bytes_not_kept:
            lines.append(f"{self.bytes_not_kept / 2**20:,.1f} MiB not kept, which the backward pass recomputes")
        if self.seconds:
            shares = self.shares
            lines.append(f"Where {duration(sum(shares))} went:")
            for name, taken in Counter(shares._asdict()).most_common():
                if taken:
                    lines.append(f"  {duration(taken):>10} {taken / sum(shares):8.0%}  {_LABELS[name]}")
        lines += _table("Stepped aside:", self.entries(Aside), self.slowest_ops)
        lines += _table("Left to PyTorch:", self.entries(Refusal), {})
        lines += _table("Flushes, with their overhead:", self.entries(Flush), {})
        lines.append(textwrap.fill(f"Verdict: {self.verdict}", WIDTH, subsequent_indent="  "))
        lines += [textwrap.fill(f"  - {text}", WIDTH, subsequent_indent="    ") for text in self.advice]
        return "\n".join(lines)

    def entries(self, kind: type) -> list[tuple[Cause, Cost]]:
        """Those whose reason is of this enum, the costliest first."""
        found = [(Cause(*cause), cost) for cause, cost in list(self.costs.items()) if isinstance(cause[1], kind)]
        return sorted(found, key=lambda entry: -entry[1].seconds)

    def _counts(self, kind: type, key: Callable[[Cause], Any]) -> Counter[Any]:
        counts: Counter[Any] = Counter()
        for cause, cost in self.entries(kind):
            counts[key(cause)] += cost.count
        return counts


_TOTALS = [each.name for each in fields(Report) if each.name != "costs"]


def duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.1f} ms"


@cache
def is_vendor_op(op: str) -> bool:
    return bool(_VENDOR_OP.fullmatch(op))


def _is_vendor(cause: Cause) -> bool:
    return isinstance(cause.reason, Refusal) and is_vendor_op(cause.op or "")


def _table(title: str, entries: list[tuple[Cause, Cost]], slowest_ops: dict[str, tuple[str, float]]) -> list[str]:
    lines = [title] if entries else []
    for cause, cost in entries[:ROWS]:
        op, line, reason = cause.op, cause.line, "a vendor op" if _is_vendor(cause) else cause.reason
        what = f"{op}: {reason}" if op else reason
        taken = duration(cost.seconds) if cost.seconds else ""  # Some entries are only counted.
        lines.append(f"  {taken:>10} {cost.count:7,}x  {what}{f'  [{line}]' if line else ''}")
        if (slowest := slowest_ops.get(op or "")) and slowest[1] * cost.count >= LEAST_SHARE * cost.seconds:
            lines.append(f"{'':23}In a call with the mode on, {slowest[0]} took {duration(slowest[1])}.")
    if rest := [cost for _, cost in entries[ROWS:]]:
        seconds, count = sum(cost.seconds for cost in rest), sum(cost.count for cost in rest)
        lines.append(f"  {duration(seconds):>10} {count:7,}x  {len(rest)} more, listed by to_dict()")
    return lines
