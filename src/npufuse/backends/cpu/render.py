"""Writes a kernel as vector C: a plain loop nest over one box, which knows nothing of threads."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce

from npufuse.backends.cpu.passes import Pass, Passes
from npufuse.backends.cpu.rounding import roundings
from npufuse.backends.cpu.width import Width, width
from npufuse.ir.kernel import READS, Instr, Kernel, Stride
from npufuse.ir.prims import BF16, COMPARISONS, F32, I64, REDUCTIONS, DType, Kind, of_kind

_SUFFIXES = dict(zip(DType, ("bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"), strict=True))
_ELEMENTARY = of_kind(Kind.ELEMENTARY) | {"fmod"}  # What include/elementary.h has.


def render(kernel: Kernel) -> str:
    """The source of a function `symbol(kernel)` that takes a `const box_t *`."""
    return _Renderer(kernel).source()


def symbol(kernel: Kernel) -> str:
    """The prefix keeps a kernel named after one op, such as `tanh`, apart from the C library's function."""
    return f"npufuse_{kernel.name.removeprefix('npufuse_')}"


def _literal(instr: Instr) -> str:
    number = instr.number
    if math.isnan(number):
        return '__builtin_nan("")'
    if math.isinf(number):
        return "__builtin_inf()" if number > 0 else "-__builtin_inf()"
    return "INT64_MIN" if instr.dtype is I64 and number == -(2**63) else repr(number)


class _Renderer:
    """In the text, `vN` is value N of the body, `pN` points at operand N, and axis N has size `nN` and index `iN`."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.passes = Passes(kernel)
        self.last = kernel.rank - 1
        self.saved = [value for each in self.passes.in_order for value in each.saved]
        self.roundings = roundings(kernel)
        self.shares_rows = not kernel.column_sums  # Otherwise threads that cooperate take whole rows.
        self.way = 0  # Which of the vectors that the innermost loop takes at a time is being written.
        self.lines: list[str] = []
        self.indent = 0

    def source(self) -> str:
        self._includes()
        with self._block(f"void {symbol(self.kernel)}(const box_t *box)"):
            self._arguments()
            self._last_tails()
            self._scratch()
            self._start_totals()
            known = [value for value in sorted(self.passes.per_row) if not self.kernel.depths[value]]
            self._define(value for value in known if not self.kernel.spans[value])
            with self._loops(range(self.passes.swept[0]), known):
                if self.passes.has_columns:
                    self._column_passes()
                else:
                    self._row_passes()
            self._store_totals()
        return "\n".join(self.lines) + "\n"

    def _includes(self) -> None:
        body = self.kernel.body
        if (chosen := width(self.kernel)) is Width.HALVED:
            self._line("#define NPUFUSE_64_BIT")
        self._line('#include "box.h"')
        self._line('#include "vector.h"')
        if chosen is Width.PAIRED:
            self._line('#include "pairs.h"')
        if any(instr.prim in ("iota", "take") for instr in body):
            self._line('#include "index.h"')
        if any(body[value].prim in _ELEMENTARY for value in self.passes.live):
            self._line('#include "elementary.h"')
        if self.passes.reductions or self.kernel.column_sums:
            self._line('#include "accumulators.h"')
        self._line("")

    def _arguments(self) -> None:
        """Copies the box into locals, since for all the compiler knows each store could change it."""
        rank = self.kernel.rank
        self._line(f"const int64_t {', '.join(f'n{axis} = box->sizes[{axis}]' for axis in range(rank))};")
        stored = {store.operand for store in self.kernel.outputs}
        counted = {instr.slot for instr in self.kernel.body if instr.prim == "iota"}
        for index, (dtype, steps) in enumerate(self.kernel.operands):
            element = f"s_{_SUFFIXES[dtype]}"
            if index in counted:
                self._line(f"const int64_t p{index} = (intptr_t)box->data[{index}] / (int64_t)sizeof({element});")
            else:
                self._line(f"{'' if index in stored else 'const '}{element} *const p{index} = box->data[{index}];")
            axes = [axis for axis, step in enumerate(steps) if step is Stride.ANY]
            if strides := ", ".join(f"s{index}_{axis} = box->strides[{index * rank + axis}]" for axis in axes):
                self._line(f"const int64_t {strides};")
        if leads := ", ".join(f"lead{index} = box->leads[{index}]" for index in self.passes.prefetched):
            self._line(f"const int64_t {leads};")
        if self.passes.streamed:
            self._line(f"const int64_t last_streamed = box->streams ? n{self.last} - LANES : -1;")

    def _last_tails(self) -> None:
        for ways in sorted({1, *(each.ways for each in self.passes.in_order)}):
            for way in range(ways):
                self._line(f"const tail_t last{way}_of{ways} = tail(n{self.last} % ({ways} * LANES) - {way} * LANES);")

    def _scratch(self) -> None:
        passes = self.passes
        if passes.has_columns and (passes.reductions or passes.kept_columns):
            with self._block("struct", " *const columns = box->scratch;"):
                for value in passes.reductions:
                    self._line(f"total_{self._reduction(value)} total{value}[{passes.block} / LANES];")
                for value in passes.kept_columns:
                    self._line(f"{self._type(value)} v{value}[{passes.block} / LANES];")
            self._line('_Static_assert(sizeof *columns <= SCRATCH_BYTES, "a block of columns must fit the scratch");')
        if self.saved:
            outer_sizes = "".join(f"n{axis} * " for axis in passes.swept[:-1])
            fields = " ".join(f"{self._type(value)} v{value};" for value in self.saved)
            ways = max(each.ways for each in passes.in_order)
            self._line(f"struct {{ {fields} }} *const scratch = box->scratch;")
            self._line(f"const int64_t row_vectors = ((n{self.last} - 1) / ({ways} * LANES) + 1) * {ways};")
            room = "SCRATCH_BYTES - TOTALS_BYTES" if self.kernel.column_sums else "SCRATCH_BYTES"
            self._line(f"const int row_fits = {outer_sizes}row_vectors * sizeof *scratch <= {room};")

    def _start_totals(self) -> None:
        if totals := self.kernel.column_sums:
            fields = " ".join(f"total_sum_f32 of{operand};" for operand, _ in totals)
            self._line(f"struct {{ {fields} }} *const totals = box->scratch + SCRATCH_BYTES - TOTALS_BYTES;")
            self._line(f"__builtin_memset(totals, 0, (n{self.last} / LANES + MAX_WAYS) * sizeof *totals);")

    def _store_totals(self) -> None:
        if self.kernel.column_sums:
            self._line(f"MERGE_COLUMNS(box, totals, n{self.last}, merge_sum_f32);")
            with self._block("if (box->leader)"), self._lane_loop(1):
                for operand, _ in self.kernel.column_sums:
                    self._write(operand, f"lanes_sum_f32(totals[j].of{operand})")

    def _row_passes(self) -> None:
        passes = self.passes
        for number, each in enumerate(passes.in_order):
            for value in each.reductions:
                self._line(f"total_{self._reduction(value)} total{value} = start_{self._reduction(value)}();")
            self._sweep(each)
            for value in each.reductions if self.shares_rows else ():
                self._line(f"MERGE_ROW(box, total{value}, merge_{self._reduction(value)});")
            self._define(value for value in sorted(passes.per_row) if self.kernel.depths[value] == number + 1)
        self._final_stores()

    def _column_passes(self) -> None:
        for depth, each in enumerate(self.passes.in_order):
            self._between_column_passes(depth, each.reductions)
            self._sweep(each)
            for value in each.reductions:
                self._line(f"MERGE_COLUMNS(box, columns->total{value}, n{self.last}, merge_{self._reduction(value)});")
        if self.passes.final_stores:
            self._between_column_passes(len(self.passes.in_order), [])

    def _between_column_passes(self, depth: int, starting: list[int]) -> None:
        """Computes the per-column values that are known after `depth` passes, and empties the next accumulators."""
        passes = self.passes
        values = [value for value in sorted(passes.per_column) if self.kernel.depths[value] == depth]
        is_final = depth == len(passes.in_order)
        if not (values or starting or is_final):
            return
        with self._block(""), self._lane_loop(1):
            read = [arg for value in values if value not in passes.reductions for arg in self.kernel.body[value].args]
            read += [store.value for store in passes.final_stores if is_final]
            self._fetch_columns(set(read).difference(values))
            self._define(values)
            for value in values:
                if value in passes.kept_columns:
                    self._line(f"columns->v{value}[j] = v{value};")
            for value in starting:
                self._line(f"columns->total{value}[j] = start_{self._reduction(value)}();")
            if is_final:
                self._final_stores()

    def _sweep(self, each: Pass) -> None:
        passes = self.passes
        # What stands in for a fetched value when the row does not fit may need values from the outer loops.
        hoisted = [value for value in passes.needed(each.values, passes.per_element) if not self._is_innermost(value)]
        with self._block(""), self._loops(range(passes.swept[0], self.last), hoisted):
            if each.saved or each.fetched:
                index = reduce(lambda outer, axis: f"({outer} * n{axis} + i{axis})", passes.swept[:-1], "0")
                self._line(f"__auto_type const row = scratch + {index} * row_vectors;")
            self._sweep_lanes(each)

    def _sweep_lanes(self, each: Pass) -> None:
        with self._lane_loop(each.ways):
            self._fetch_columns(self.passes.read_by(each))
            for value in filter(self._is_innermost, each.values):
                for _ in self._ways(each.ways):
                    if value in each.fetched:
                        self._fetch_or_recompute(value)
                    else:
                        self._define([value])
            for _ in self._ways(each.ways):
                self._consume(each)

    def _consume(self, each: Pass) -> None:
        for value in each.saved:
            self._line(f"if (row_fits) row[{self._slot}].v{value} = {self._name(value)};")
        for value in each.reductions:
            # A dead lane of a column is never stored, so it needs no mask.
            total, lanes = f"total{value}", self._tail
            if self.passes.has_columns:
                total, lanes = f"columns->{total}[j]", "FULL_TAIL"
            source = self._name(self.kernel.body[value].args[0])
            self._line(f"{total} = fold_{self._reduction(value)}({total}, {source}, {lanes});")
        for store in each.stores:
            self._write(store.operand, self._name(store.value))
        for operand, value in each.column_sums:
            total = f"totals[{self._slot}].of{operand}"
            self._line(f"{total} = fold_sum_f32({total}, {self._name(value)}, FULL_TAIL);")
        for operand in each.prefetched:
            condition = "if (last_streamed < 0) " if operand in self.passes.streamed else ""
            self._line(f"{condition}prefetch({self._address(operand)} + lead{operand});")

    def _fetch_columns(self, values: Collection[int]) -> None:
        for value in self.passes.kept_columns:
            if value in values:
                self._line(f"const {self._type(value)} v{value} = columns->v{value}[j];")

    def _fetch_or_recompute(self, value: int) -> None:
        *steps, _ = filter(self._is_innermost, self.passes.needed([value], self.passes.per_element))
        fetch = f"USUALLY(row_fits) ? row[{self._slot}].v{value}"
        with self._block(f"const {self._type(value)} {self._name(value)} = {fetch} : (", ");", gap=""):
            self._define(steps)
            self._line(f"{self._expression(value)};")

    def _final_stores(self) -> None:
        if self.passes.final_stores:
            with self._block("if (box->leader)" if self.shares_rows else ""):
                for store in self.passes.final_stores:
                    self._write(store.operand, self._name(store.value))

    def _write(self, operand: int, value: str) -> None:
        dtype, steps = self.kernel.operands[operand]
        suffix, address = _SUFFIXES[dtype], self._address(operand)
        if steps[-1] is Stride.ANY:
            self._line(f"scatter_{suffix}({address}, s{operand}_{self.last}, {value}, {self._tail});")
        elif operand in self.passes.streamed:
            self._line(f"stream_{suffix}({address}, {value}, {self._tail}, {self._index(self.last)} <= last_streamed);")
        else:
            self._line(f"store_{suffix}({address}, {value}, {self._tail if steps[-1] else 'tail(1)'});")

    def _define(self, values: Iterable[int]) -> None:
        for value in values:
            self._line(f"const {self._type(value)} {self._name(value)} = {self._expression(value)};")

    def _expression(self, value: int) -> str:
        instr = self.kernel.body[value]
        prim, suffix = instr.prim, _SUFFIXES[instr.dtype]
        if prim in READS:
            return self._read(instr)
        if prim == "scalar":
            function = "scalar_f32" if instr.dtype is F32 else f"splat_{suffix}"
            return f"{function}(box->scalars[{instr.slot}].{'real' if instr.dtype.is_float else 'whole'})"
        if prim == "const":
            return f"splat_{suffix}({_literal(instr)})"
        if prim in REDUCTIONS:
            name = self._reduction(value)
            return (
                f"lanes_{name}(columns->total{value}[j])" if self.passes.has_columns else f"across_{name}(total{value})"
            )
        source = _SUFFIXES[self.kernel.body[instr.args[0]].dtype]
        function = f"{prim}_{source if prim in COMPARISONS else suffix}"
        if prim == "cast":
            how = self.roundings[instr.args[0]].name.lower() if instr.dtype is BF16 else "cast"
            function = f"{how}_{source}_{suffix}"
        return f"{function}({', '.join(map(self._name, instr.args))})"

    def _read(self, instr: Instr) -> str:
        suffix, address = _SUFFIXES[instr.dtype], self._address(instr.slot)
        stride = self.kernel.operands[instr.slot].strides[-1]
        step = f"s{instr.slot}_{self.last}" if stride is Stride.ANY else int(stride)
        if instr.prim == "iota":
            return f"IOTA({suffix}, {address}, {step})"
        if instr.prim == "take":
            (offset,) = instr.args
            offset_suffix, offsets = _SUFFIXES[self.kernel.body[offset].dtype], self._name(offset)
            if self._is_innermost(offset):
                return f"TAKE({suffix}, {offset_suffix}, {address}, {step}, {offsets}, {self._tail})"
            address += f" + LANES_AS_ARRAY({offset_suffix}, {offsets})[0]"
        if stride is Stride.ANY:
            return f"gather_{suffix}({address}, {step}, {self._tail})"
        return f"load_{suffix}({address}, {self._tail})" if stride else f"splat_{suffix}(*({address}))"

    def _address(self, operand: int) -> str:
        terms = [f"p{operand}"]
        for axis, step in enumerate(self.kernel.operands[operand].strides):
            if step:
                terms.append(self._index(axis) + ("" if step is Stride.UNIT else f" * s{operand}_{axis}"))
        return " + ".join(terms)

    def _ways(self, count: int) -> Iterator[None]:
        """Repeats what the caller writes, once for each vector that the innermost loop takes at a time."""
        for way in range(count):
            self.way = way
            yield
        self.way = 0

    def _index(self, axis: int) -> str:
        return f"(i{axis} + {self.way} * LANES)" if self.way and axis == self.last else f"i{axis}"

    def _name(self, value: int) -> str:
        return f"v{value}_{self.way}" if self.way and self._is_innermost(value) else f"v{value}"

    @property
    def _tail(self) -> str:
        return f"t{self.way}"

    @property
    def _slot(self) -> str:
        return f"j + {self.way}" if self.way else "j"

    def _type(self, value: int) -> str:
        return f"v_{_SUFFIXES[self.kernel.body[value].dtype]}"

    def _reduction(self, value: int) -> str:
        instr = self.kernel.body[value]
        return f"{instr.prim.removeprefix('reduce_')}_{_SUFFIXES[instr.dtype]}"

    def _is_innermost(self, value: int) -> bool:
        return bool(self.kernel.spans[value] >> self.last)

    @contextmanager
    def _loops(self, axes: Iterable[int], values: Collection[int]) -> Iterator[None]:
        """Opens a loop for each axis, and defines each of `values` in the loop over the last axis that it spans."""
        with ExitStack() as stack:
            for axis in axes:
                stack.enter_context(self._block(f"for (int64_t i{axis} = 0; i{axis} < n{axis}; i{axis}++)"))
                self._define(value for value in values if self.kernel.spans[value].bit_length() == axis + 1)
            yield

    @contextmanager
    def _lane_loop(self, ways: int) -> Iterator[None]:
        """Opens the loop over the last axis. Its one body serves the last, partial vectors too, to compile quickly."""
        i, n, stride = f"i{self.last}", f"n{self.last}", "LANES" if ways == 1 else f"{ways} * LANES"
        self._line(f"tail_t {', '.join(f't{way} = FULL_TAIL' for way in range(ways))};")
        with self._block(f"for (int64_t {i} = 0, j = 0; {i} < {n}; {i} += {stride}, j += {ways})"):
            with self._block(f"if (RARELY({i} > {n} - {stride}))"):
                for way in range(ways):
                    self._line(f"SET_TAIL(t{way}, last{way}_of{ways});")
            yield

    @contextmanager
    def _block(self, head: str, end: str = "", gap: str = " ") -> Iterator[None]:
        self._line(f"{head}{gap}{{".lstrip())
        self.indent += 1
        yield
        self.indent -= 1
        self._line(f"}}{end}")

    def _line(self, text: str) -> None:
        self.lines.append("    " * self.indent + text)
