"""Decides whether sizes that may never come again are worth a recording.

A recording takes the host several times as long as eager does. That is repaid by the next call with the same sizes, or
at once if the tensors are large. But a text that is being generated has a new length for each small step.
"""

from typing import NamedTuple

# The host's seconds in a recording, on the machine of `CpuBackend.costs`: for each node, and for each distinct
# signature and plan.
NODE, SIGNATURE, PLAN = 8e-6, 1.5e-4, 7e-4
NEGLIGIBLE_SECONDS = 6e-3
MAX_REMEMBERED = 4096


class Estimate(NamedTuple):
    """Of one recorded call. Both follow from counts and constants, so every run takes the same decisions."""

    recording_seconds: float
    saved_seconds: float
    traffic_seconds: float  # The part of the saving that grows with the sizes.


class NewSizes:
    def __init__(self) -> None:
        self._seen: set[tuple[int, ...]] = set()
        self._sizes: list[int] = []
        self._estimate = Estimate(0.0, 0.0, 0.0)

    def note(self, sizes: list[int], estimate: Estimate) -> None:
        self._sizes, self._estimate = sizes, estimate

    def should_record(self, sizes: list[int]) -> bool:
        """`sizes` are the graph's integer inputs. The traffic is taken to grow as the fastest of them."""
        growths = [size / max(old, 1) for size, old in zip(sizes, self._sizes, strict=False) if size != old]
        cost, saving, traffic = self._estimate
        if not growths or cost <= NEGLIGIBLE_SECONDS + saving + traffic * (max(growths) - 1):
            return True
        if tuple(sizes) in self._seen:
            self._seen.discard(tuple(sizes))  # If its program is dropped for lack of room, it starts afresh.
            return True
        if len(self._seen) >= MAX_REMEMBERED:
            self._seen.clear()
        self._seen.add(tuple(sizes))
        return False
