"""What a block fused, what it left to PyTorch, and why."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from npufuse.refusal import Aside, Flush, Refusal

ROWS = 8  # Of each ranking that is printed.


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
    capture_seconds: float = 0.0  # What having the mode on added to the calls that it saw.

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A report that an earlier release pickled lacks the newer fields."""
        Report.__init__(self, **state[1])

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

    def charge(self, cause: tuple[Any, ...], seconds: float, count: int = 1) -> None:
        cost = self.costs.get(cause)
        if cost is None:
            self.costs[cause] = Cost(count, seconds)
        else:
            cost.count += count
            cost.seconds += seconds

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
        self.kernel_seconds += inner.kernel_seconds
        self.vendor_seconds += inner.vendor_seconds
        self.capture_seconds += inner.capture_seconds
        for cause, cost in inner.costs.items():
            self.charge(cause, cost.seconds, cost.count)

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report as plain numbers, strings and lists, the costliest entries first."""
        return {name: getattr(self, name) for name in _TOTALS} | {
            name: [
                {"op": op, "reason": reason.name.lower(), "explanation": str(reason), "line": line}
                | {"count": cost.count, "seconds": cost.seconds}
                for (op, reason, line), cost in self.entries(kind)
            ]
            for name, kind in (("fallbacks", Refusal), ("flushes", Flush), ("stepped_aside", Aside))
        }

    def __str__(self) -> str:
        gemms = f" ({self.gemms:,} of them deferred matrix products)" if self.gemms else ""
        lines = [
            f"npufuse: {self.ops_fused:,} ops fused into {self.launches:,} launches, {self.ops_eager:,} eager{gemms}",
            f"  {self.bytes_saved / 1e6:,.1f} MB of memory traffic saved;"
            f" {self.compiles:,} kernels compiled, {self.compile_seconds:.2f} s waited for kernels",
        ]
        if not self.ops_fused and any(cause.reason is Refusal.TOO_SMALL for cause, _ in self.entries(Refusal)):
            lines.append("  Nothing was worth fusing: ops this small are faster outside a block.")
        lines += _table("Left to PyTorch, by time spent there:", self.entries(Refusal))
        lines += _table("Flushes, by time spent running them:", self.entries(Flush))
        lines += _table("Stepped aside:", self.entries(Aside))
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


def _table(title: str, entries: list[tuple[Cause, Cost]]) -> list[str]:
    lines = [title] if entries else []
    for (op, reason, line), cost in entries[:ROWS]:
        what = f"{op}: {reason}" if op else reason
        lines.append(f"  {cost.seconds * 1e3:9.1f} ms {cost.count:7,}x  {what}{f'  [{line}]' if line else ''}")
    if rest := [cost for _, cost in entries[ROWS:]]:
        seconds, count = sum(cost.seconds for cost in rest), sum(cost.count for cost in rest)
        lines.append(f"  {seconds * 1e3:9.1f} ms {count:7,}x  {len(rest)} more, listed by to_dict()")
    return lines
