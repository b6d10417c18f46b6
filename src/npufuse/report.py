"""What a block fused, what it left to PyTorch, and why."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from npufuse.refusal import Flush, Refusal

ROWS = 8  # Of each ranking that is printed.


@dataclass(slots=True)
class Cost:
    count: int = 0
    seconds: float = 0.0


class Cause(NamedTuple):
    op: str | None  # None for a flush.
    reason: Refusal | Flush
    line: str | None  # The user's source line, if `source_lines` is on.


@dataclass(slots=True)
class Report:
    """Counts within one block, nested blocks included. Fused ops are counted when they are flushed."""

    ops_fused: int = 0  # Calls served by generated kernels, or dropped as dead.
    ops_eager: int = 0  # Calls that computed or copied data in PyTorch's own kernels.
    gemms: int = 0  # Those of the eager calls that were matrix products run as graph nodes.
    launches: int = 0
    compiles: int = 0  # A hit in the disk cache is not a compile.
    compile_seconds: float = 0.0  # How long the program waited for kernels to be built or loaded.
    bytes_saved: int = 0  # What the fused ops would have read and written one by one, less what their kernels did.
    costs: dict[tuple[Any, ...], Cost] = field(default_factory=dict, repr=False)  # By `Cause`.

    @property
    def fallbacks(self) -> Counter[tuple[str, Refusal]]:
        """The calls left to PyTorch, by op and reason. Each such member of a partly fused foreach call counts."""
        counts: Counter[tuple[str, Refusal]] = Counter()
        for (op, reason, _), cost in self.costs.items():
            if op:
                counts[op, reason] += cost.count
        return counts

    @property
    def flushes(self) -> Counter[Flush]:
        """The times that pending calls were run, by reason."""
        counts: Counter[Flush] = Counter()
        for (op, reason, _), cost in self.costs.items():
            if not op:
                counts[reason] += cost.count
        return counts

    def charge(self, cause: tuple[Any, ...], seconds: float, count: int = 1) -> None:
        cost = self.costs.get(cause) or self.costs.setdefault(cause, Cost())
        cost.count += count
        cost.seconds += seconds

    def add(self, other: "Report") -> None:
        for name in _TOTALS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for cause, cost in other.costs.items():
            self.charge(cause, cost.seconds, cost.count)

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report as plain numbers, strings and lists, the costliest entries first."""
        entries = [
            {"op": op, "reason": reason.name.lower(), "explanation": str(reason), "line": line}
            | {"count": cost.count, "seconds": cost.seconds}
            for (op, reason, line), cost in self._ranked()
        ]
        return {name: getattr(self, name) for name in _TOTALS} | {
            "fallbacks": [entry for entry in entries if entry["op"]],
            "flushes": [entry for entry in entries if entry["op"] is None],
        }

    def __str__(self) -> str:
        gemms = f" ({self.gemms:,} of them deferred matrix products)" if self.gemms else ""
        lines = [
            f"npufuse: {self.ops_fused:,} ops fused into {self.launches:,} launches, {self.ops_eager:,} eager{gemms}",
            f"  {self.bytes_saved / 1e6:,.1f} MB of memory traffic saved;"
            f" {self.compiles:,} kernels compiled, {self.compile_seconds:.2f} s waited for kernels",
        ]
        ranked = self._ranked()
        if not self.ops_fused and any(cause.reason is Refusal.TOO_SMALL for cause, _ in ranked):
            lines.append("  Nothing was worth fusing: ops this small are faster outside a block.")
        lines += _table("Left to PyTorch, by time spent there:", [entry for entry in ranked if entry[0].op])
        lines += _table("Flushes, by time spent running them:", [entry for entry in ranked if not entry[0].op])
        return "\n".join(lines)

    def _ranked(self) -> list[tuple[Cause, Cost]]:
        return sorted(((Cause(*cause), cost) for cause, cost in self.costs.items()), key=lambda e: -e[1].seconds)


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
