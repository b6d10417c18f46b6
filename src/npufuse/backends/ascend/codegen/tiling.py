"""Cuts one geometry into tiles that fit on chip, and shares them among the cores.

Each candidate is priced by the cycles of its busiest core, with the time model's rates. Short and scattered transfers
are priced higher than that model has them, on the vendor's guidance.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

from npufuse.backends.ascend.codegen.access import Access
from npufuse.backends.ascend.codegen.body import Body
from npufuse.backends.ascend.codegen.footprint import Footprint, Spacing
from npufuse.backends.ascend.codegen.vector import LANE_GROUP
from npufuse.backends.ascend.rates import INSTRUCTION_CYCLES, REPEAT_LANES, Chip
from npufuse.backends.sizes import divide_up, round_up
from npufuse.ir.kernel import Geometry

MAX_ROWS = 248  # An instruction repeats at most 255 times: once for each row, or for each 64 lanes of a tile.
MAX_COLUMNS = 127 * LANE_GROUP
# The terms of a column sum that are added one after another. So few stay within a part in a million, and a
# compensated sum would keep a second tile on chip.
MAX_RUN = 64
_BLOCK_BYTES = 32
_LONGEST_GAP = 2**32 - 1
_TRANSPOSE_SIDE = 16

# These prices are in bytes.
_SHORTEST_TILE = 8 << 10  # A shorter transfer of a tile is taken to last as long as this one.
_TRANSFER_PRICE = 2 << 10
_ROW_PRICE = 128  # For each further run of a transfer that is not contiguous.
_LAUNCH_PRICE = 1 << 20
_BYTES_PER_CYCLE = Chip().core_bytes_per_cycle(Chip().cores)
# A tile that leaves no room to keep banks apart has conflicts, and must be this many times cheaper otherwise.
_WITHOUT_THIRDS, _WITHOUT_SKEWS = 1.07, 1.25


class Tiling(NamedTuple):
    extents: tuple[int, ...]
    row_axis: int | None
    rows: int
    pitch: int
    tiles: tuple[int, ...]  # Along each axis.
    paces: tuple[int, ...]
    jobs: int
    sweeps: int
    teams: int  # Each takes consecutive jobs.
    parts: int  # The cores in a team. More than one share the sweeps of a job, with a launch for each pass.
    spacing: Spacing = Spacing()

    @property
    def runs(self) -> int:
        """The partial rows of each column sum. A core's sums outlast a job only if the next has the same columns."""
        return self.jobs if self.sweeps > 1 else self.teams * divide_up(self.jobs, self.teams * MAX_RUN)


def choose_tiling(body: Body, footprint: Footprint, geometry: Geometry, cores: int, prefer_split: bool) -> Tiling:
    planner = _Planner(body, footprint, geometry, cores)
    best = min(
        dict.fromkeys(planner.candidates()),
        key=lambda tiling: (prefer_split and tiling.parts == 1, planner.price(tiling), tiling.teams * tiling.parts),
    )
    return best._replace(spacing=footprint.spacing(best.rows, best.pitch))


class _Planner:
    def __init__(self, body: Body, footprint: Footprint, geometry: Geometry, cores: int) -> None:
        self.body, self.footprint, self.cores = body, footprint, cores
        self.sizes, self.strides = geometry.sizes, geometry.strides
        self.reduced, self.last = body.kernel.reduced, body.kernel.rank - 1
        self.accesses = body.accesses
        self.alignment = _BLOCK_BYTES // min([4] + [each.dtype.size for each in self.accesses if each.is_tile])
        if body.transposed_axis is not None:
            self.alignment = max(self.alignment, _TRANSPOSE_SIDE)
        # Axes along which held operands move go outermost, so that those are read again as seldom as can be.
        held = [each for each in body.held if each.is_tile]
        self.order = sorted(
            range(self.last + 1),
            key=lambda axis: (self.reduced[axis], -sum(each.dtype.size for each in held if each.span >> axis & 1)),
        )

    def candidates(self) -> Iterator[Tiling]:
        across = self.body.transposed_axis
        fewest = 1 if across is None else self.alignment
        step = LANE_GROUP if across is None else self.alignment
        widths = range(step, MAX_COLUMNS + 1, step)
        rooms = self.footprint.fits_apart, self.footprint.fits_skewed, self.footprint.fits
        widest = (step * bisect_right(widths, False, key=partial(self._overflows, fits, fewest)) for fits in rooms)
        limits = list(filter(None, widest))
        limits += [1 << power for power in range(13, 4, -1) if 1 << power < limits[-1]]
        for width in dict.fromkeys(self._extent(self.last, divide_up(self.sizes[-1], limit)) for limit in limits):
            stackable = [axis for axis in range(self.last) if self._can_stack(axis, width)]
            if across is None and not stackable:
                yield from self._shares([1] * self.last + [width], None)
                continue
            heights = list(filter(None, (self._most_rows(fits, width) for fits in rooms)))
            if prod(self.sizes) < 4 * self.cores * heights[0] * width:  # A core's pipes overlap only between tiles.
                heights += [heights[0] // 2, heights[0] // 4]
            for row_axis in stackable if across is None else [across]:
                for pieces in {divide_up(self.sizes[row_axis], height) for height in heights if height}:
                    extents = [1] * self.last + [width]
                    extents[row_axis] = self._extent(row_axis, pieces)
                    yield from self._shares(extents, row_axis)

    def _padded(self, rows: int, width: int) -> tuple[int, int]:
        """The rows and the pitch on chip. A transposition takes 16 lines at once, and odd strides part their banks."""
        unit = self.alignment
        if self.body.transposed_axis is None:
            return rows, round_up(width, unit)
        return (divide_up(rows, unit) | 1) * unit, (divide_up(width, unit) | 1) * unit

    def _overflows(self, fits: Callable[[int, int], bool], rows: int, width: int) -> bool:
        rows, pitch = self._padded(rows, width)
        return rows > MAX_ROWS or rows * pitch > MAX_COLUMNS or not fits(rows, pitch)

    def _extent(self, axis: int, pieces: int) -> int:
        extent = divide_up(self.sizes[axis], pieces)
        if axis == self.last:  # Long rows are cut at 512 bytes, where transfers are fastest.
            is_long = extent > 8 * LANE_GROUP and self.body.transposed_axis is None
            extent = round_up(extent, LANE_GROUP if is_long else self.alignment)
        elif axis == self.body.transposed_axis:
            extent = round_up(extent, self.alignment)
        return min(extent, self.sizes[axis])

    def _most_rows(self, fits: Callable[[int, int], bool], width: int) -> int:
        heights = range(1, min(MAX_ROWS, MAX_COLUMNS // width) + 1)
        return bisect_right(heights, False, key=lambda rows: self._overflows(fits, rows, width))

    def _can_stack(self, axis: int, width: int) -> bool:
        """Whether one copy can take several rows. Its gap between rows has 32 bits and no sign."""
        return self.sizes[axis] > 1 and all(
            0 <= (self.strides[each.operand][axis] - (width if each.is_tile else 1)) * each.dtype.size <= _LONGEST_GAP
            for each in self.accesses
            if each.span >> axis & 1
        )

    def _shares(self, extents: list[int], row_axis: int | None) -> Iterator[Tiling]:
        """The tiles as they are, and cut a little smaller so that every core gets the same number."""
        whole = self._tiling(extents, row_axis, 1)
        for tiling in dict.fromkeys((whole, self._tiling(extents, row_axis, self.cores))):
            yield tiling
            is_split = tiling.parts > 1
            count, takers = (tiling.sweeps, tiling.parts) if is_split else (tiling.jobs, self.cores)
            for axis in (row_axis, self.last):
                if axis is not None and self.reduced[axis] == is_split:
                    pieces = round_up(count, takers) * tiling.tiles[axis] // count
                    evened = [*extents[:axis], self._extent(axis, pieces), *extents[axis + 1 :]]
                    yield self._tiling(evened, row_axis, tiling.parts)

    def _tiling(self, extents: list[int], row_axis: int | None, most_parts: int) -> Tiling:
        tiles = [divide_up(size, extent) for size, extent in zip(self.sizes, extents, strict=True)]
        paces, counts = [1] * len(tiles), {False: 1, True: 1}
        for axis in reversed(self.order):
            paces[axis] = counts[self.reduced[axis]]
            counts[self.reduced[axis]] *= tiles[axis]
        jobs, sweeps = counts[False], counts[True]
        rows, pitch = self._padded(1 if row_axis is None else extents[row_axis], extents[-1])

        # The partial results of a job are merged in one tile.
        result_rows = rows if row_axis is not None and not self.reduced[row_axis] else 1
        if self.reduced[-1]:
            mergeable = round_up(rows * pitch, LANE_GROUP) // round_up(result_rows, 8)
        else:
            mergeable = rows if result_rows == 1 else 1
        parts = max(min(most_parts, self.cores // jobs, sweeps, mergeable), 1) if self.body.reductions else 1
        teams = min(jobs, self.cores)
        return Tiling(tuple(extents), row_axis, rows, pitch, tuple(tiles), tuple(paces), jobs, sweeps, teams, parts)

    def price(self, tiling: Tiling) -> float:
        body = self.body
        jobs = divide_up(tiling.jobs, tiling.teams)
        visits = jobs * divide_up(tiling.sweeps, tiling.parts)

        def passes(access: Access) -> int:
            return 1 if tiling.sweeps == 1 else max(body.last_pass + 1 - access.level, 1)

        moved = sum(self._transfer(each, tiling) * visits * passes(each) for each in body.streamed)
        moved += sum(self._transfer(each, tiling) * visits for each in body.element_stores)
        moved += sum(self._transfer(each, tiling) * jobs for each in body.row_stores)
        partial_rows = divide_up(tiling.runs, tiling.teams) * divide_up(tiling.sweeps, tiling.parts)
        moved += len(body.kernel.column_sums) * partial_rows * (_TRANSFER_PRICE + 2 * 4 * tiling.extents[-1])
        waiting = sum(
            self._transfer(each, tiling) * self._reads(each, tiling, visits, passes(each)) for each in body.held
        )

        instructions, cycles = body.work
        visits *= 1 if tiling.sweeps == 1 else body.last_pass + 1
        computing = visits * (instructions * INSTRUCTION_CYCLES + cycles * tiling.rows * tiling.pitch / REPEAT_LANES)
        moving = moved / _BYTES_PER_CYCLE
        launches = body.last_pass + bool(body.row_stores) if tiling.parts > 1 else 0
        # The two overlap, but for one visit.
        overlapped = max(moving, computing) + min(moving, computing) / visits
        if not self.footprint.fits_apart(tiling.rows, tiling.pitch):
            overlapped *= _WITHOUT_THIRDS if self.footprint.spacing(tiling.rows, tiling.pitch).skews else _WITHOUT_SKEWS
        return overlapped + (waiting + launches * _LAUNCH_PRICE) / _BYTES_PER_CYCLE

    def _reads(self, held: Access, tiling: Tiling, visits: int, passes: int) -> int:
        """How often a core reads a held operand. Its share may start amid the tiles that one read serves."""
        moving = [at for at, axis in enumerate(self.order) if held.span >> axis & 1 and tiling.tiles[axis] > 1]
        reuse = prod(tiling.tiles[axis] for axis in self.order[max(moving, default=-1) + 1 :])
        distinct, cores = prod(tiling.tiles) // reuse, tiling.teams * tiling.parts
        straddles = reuse > 1 and bool(cores % distinct and distinct % cores)
        return (divide_up(visits, reuse) + straddles) * (passes if reuse < tiling.sweeps else 1)

    def _transfer(self, access: Access, tiling: Tiling) -> int:
        width = tiling.extents[-1] if access.is_tile else 1
        rows = runs = 1
        if tiling.row_axis is not None and access.span >> tiling.row_axis & 1:
            is_dense = self.strides[access.operand][tiling.row_axis] == width and width in (1, tiling.pitch)
            rows = tiling.extents[tiling.row_axis]
            runs = width if access.is_transposed else 1 if is_dense else rows
        moved = max(rows * width * access.dtype.size, _SHORTEST_TILE * access.is_tile)
        return _TRANSFER_PRICE + moved + _ROW_PRICE * (runs - 1)
