"""Finds unrolled loops among the calls, and cuts them into chunks of whole iterations.

Fusing as much as fits would build a kernel for each phase and each remainder of a loop, and plan each length afresh.
With chunks of one fixed length, and single iterations for the rest, a few kernels and schedules serve every length.
"""

from collections.abc import Hashable, Iterator, Sequence
from math import ceil
from typing import NamedTuple

MAX_SLICED_INPUTS = 4
MAX_WHOLE_ITERATIONS = 8  # A loop this short is more likely a formula, such as a polynomial, than of varying length.
MAX_PERIOD = 64  # In calls.
CHUNK_CALLS = 32  # A longer chunk would save little more traffic.


class CallPattern(NamedTuple):
    """What a call does, whatever its sizes."""

    structure: Hashable
    is_vendor: bool  # The vendor does all of its work.
    is_elementwise: bool  # It has only stages, and none reduces.
    writes_slices: bool  # It writes a result in pieces.


def find_unsplit(patterns: Sequence[CallPattern], sources: Sequence[Sequence[int]]) -> set[int]:
    """The calls of chains that meet too many results in pieces, as the sum of a loop's sliced gradients does.

    Each piece would cut the rest of the chain once more. `sources` has, for each call, the calls that it reads from.
    """
    met: list[set[int]] = []
    for call, (pattern, own) in enumerate(zip(patterns, sources, strict=True)):
        sliced = {each for source in own if pattern.is_elementwise for each in met[source]}
        met.append(sliced | {call} if pattern.writes_slices else sliced)
        if len(sliced) > MAX_SLICED_INPUTS:
            met[-1] = set(sorted(sliced)[: MAX_SLICED_INPUTS + 1])
    unsplit = {call for call, sliced in enumerate(met) if len(sliced) > MAX_SLICED_INPUTS}
    for call in reversed(range(len(patterns))) if unsplit else ():
        if call in unsplit:
            unsplit.update([source for source in sources[call] if patterns[source].is_elementwise])
    return unsplit


def find_chunks(patterns: Sequence[CallPattern], sources: Sequence[Sequence[int]]) -> list[int]:
    """The calls at which a new chunk starts."""
    starts: list[int] = []
    stored = {source for pattern, own in zip(patterns, sources, strict=True) if pattern.is_vendor for source in own}
    for start, period, stop in _repeats([pattern.structure for pattern in patterns]):
        # Chains that take turns, as the gradients of two inputs do, make an iteration of several repeats.
        distances = [at - source for at in range(stop - period, stop) for source in sources[at] if source >= start]
        period *= ceil(max([distance for distance in distances if distance <= MAX_PERIOD], default=1) / period)
        if (stop - start) // period <= MAX_WHOLE_ITERATIONS:
            continue
        # For each place in one iteration, the results that a cut there would separate from their readers.
        crossing = {
            cut: {source for at in range(cut, cut + period) for source in sources[at] if start <= source < cut}
            for cut in range(start + period, start + 2 * period)
        }
        if not all(crossing.values()):
            continue  # The iterations are independent, so their kernels repeat as they are, and can share a launch.
        # What the vendor reads is stored in any case.
        first = min(crossing, key=lambda cut: len(crossing[cut] - stored)) - period
        length = next((count for count in (8, 4, 2) if count * period <= CHUNK_CALLS), 1)
        # The last iteration is always single, so that whatever follows the loop joins one kernel and not two.
        last = (stop - first) // period - 1
        iterations = [*range(length, last, length), *range(last // length * length, last + 1)]
        starts += [first + iteration * period for iteration in iterations if iteration]
    return sorted(set(starts))


def _repeats(kinds: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """The start, period and stop of each run that repeats more than `MAX_WHOLE_ITERATIONS` times."""
    start = 0
    while longest := min((len(kinds) - start) // (MAX_WHOLE_ITERATIONS + 1), MAX_PERIOD):
        for period in range(1, longest + 1):
            stop = start + period
            while stop < len(kinds) and kinds[stop] == kinds[stop - period]:
                stop += 1
            if (stop - start) // period > MAX_WHOLE_ITERATIONS:
                yield start, period, stop
                start = stop
                break
        else:
            start += 1
