"""Lays many independent uses of one kernel out in the table that prelude/jobs.h reads.

Each job gets blocks in proportion to its size. There are more blocks than cores, and a core that finishes one is given
the next.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from math import prod

from npufuse.backends.ascend.codegen import parameters
from npufuse.backends.ascend.codegen.body import Body
from npufuse.backends.ascend.codegen.footprint import Footprint
from npufuse.backends.ascend.codegen.tiling import choose_tiling
from npufuse.backends.sizes import divide_up
from npufuse.ir.kernel import Geometry

# The runtime keeps arguments of up to 40 KiB in a pool, and allocates device memory for any that are longer.
MAX_TABLE_BYTES = 32 << 10
_ROUNDS = 4  # Blocks for each core. More of them even the cores out, but each has to fill its pipeline.
_WORD = 8

Job = tuple[int, bytes]  # Its number of blocks, and the parameters that follow from its geometry.


class Table:
    """One launch, of consecutive jobs from number `first` on."""

    def __init__(self, body: Body, first: int, jobs: Sequence[Job], sizes: Sequence[int]) -> None:
        operands, scalars = len(body.kernel.operands), len(body.kernel.scalars)
        self.blocks = sum(blocks for blocks, _ in jobs)
        self._addresses = slice(first * operands, (first + len(jobs)) * operands)
        self._scalars = slice(first * scalars, (first + len(jobs)) * scalars)
        self._pack = struct.Struct(f"<{len(jobs) * operands}Q{parameters.scalar_format(body.kernel) * len(jobs)}").pack

        records = {job: struct.pack("<q", job[0]) + job[1] for job in jobs}
        record_words = len(records[jobs[0]]) // _WORD
        places = {job: self.blocks + index * record_words for index, job in enumerate(records)}
        addresses_at = self.blocks + len(records) * record_words
        scalars_at = addresses_at + len(jobs) * operands
        # The longest blocks go first, so that short ones fill the gaps at the end.
        order = sorted(range(len(jobs)), key=lambda index: -sizes[index] / jobs[index][0])
        entries = [
            struct.pack(
                "<4H", block, addresses_at + index * operands, scalars_at + index * scalars, places[jobs[index]]
            )
            for index in order
            for block in range(jobs[index][0])
        ]
        self._head = b"".join([*entries, *records.values()])

    def fill(self, addresses: Sequence[int], scalars: Sequence[float]) -> bytes:
        return self._head + self._pack(*addresses[self._addresses], *scalars[self._scalars])


def plan(body: Body, footprint: Footprint, geometries: Sequence[Geometry], cores: int) -> list[Job | None]:
    """None stands for a reduction that is best split among cores, which takes launches of its own."""
    block_size = divide_up(sum([prod(geometry.sizes) for geometry in geometries]), cores * _ROUNDS)

    @cache
    def job(geometry: Geometry) -> Job | None:
        tiling = choose_tiling(body, footprint, geometry, divide_up(prod(geometry.sizes), block_size), False)
        return parameters.launches(body, geometry, tiling)[0] if tiling.parts == 1 else None

    return list(map(job, geometries))


def tables(body: Body, jobs: Sequence[Job], sizes: Sequence[int]) -> Iterator[Table]:
    kernel = body.kernel
    first, nbytes, seen = 0, 0, set[Job]()
    for index, job in enumerate(jobs):
        own, record = _WORD * (job[0] + len(kernel.operands) + len(kernel.scalars)), _WORD + len(job[1])
        if nbytes + own + record > MAX_TABLE_BYTES:
            yield Table(body, first, jobs[first:index], sizes[first:index])
            first, nbytes, seen = index, 0, set()
        nbytes += own + (0 if job in seen else record)
        seen.add(job)
    yield Table(body, first, jobs[first:], sizes[first:])
