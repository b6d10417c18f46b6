"""Writes a kernel as vector C: a plain loop nest over one box, which knows nothing of threads."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from npufuse.backends.cpu.passes import Pass, Passes
from npufuse.ir.kernel import Instr, Kernel, Step, Store
from npufuse.ir.prims import COMPARISONS, F64, I64, REDUCTIONS, DType

_SUFFIXES = dict(zip(DType, ("bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"), strict=True))
_ELEMENTARY = frozenset({"exp", "expm1", "log", "log1p", "tanh", "erf", "erfc", "sin", "cos", "pow", "fmod"})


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
        self.plan = Passes(kernel)
        self.last = kernel.rank - 1
        self.saved = [value for each in self.plan.passes for value in each.saved]
        self.lines: list[str] = []
        self.indent = 0

    def source(self) -> str:
        self._includes()
        with self._block(f"void {symbol(self.kernel)}(const box_t *box)"):
            self._arguments()
            self._scratch()
            known = [value for value in sorted(self.plan.per_row) if not self.kernel.depths[value]]
            self._define(value for value in known if not self.kernel.spans[value])
            with self._loops(range(self.plan.swept[0]), known):
                if self.plan.has_columns:
                    self._column_passes()
                else:
                    self._row_passes()
        return "\n".join(self.lines) + "\n"

    def _includes(self) -> None:
        body = self.kernel.body
        if any(instr.dtype in (F64, I64) for instr in body):
            self._line("#define NPUFUSE_64_BIT")
        self._line('#include "box.h"')
        self._line('#include "vector.h"')
        if any(body[value].prim in _ELEMENTARY for value in self.plan.live):
            self._line('#include "elementary.h"')
        if self.plan.reductions:
            self._line('#include "accumulators.h"')
        self._line("")

    def _arguments(self) -> None:
        """Copies the box into locals, since for all the compiler knows each store could change it."""
        rank = self.kernel.rank
        self._line(f"const int64_t {', '.join(f'n{axis} = box->sizes[{axis}]' for axis in range(rank))};")
        stored = {store.operand for store in self.kernel.stores}
        for index, (dtype, steps) in enumerate(self.kernel.operands):
            self._line(
                f"{'' if index in stored else 'const '}s_{_SUFFIXES[dtype]} *const p{index} = box->data[{index}];"
            )
            axes = [axis for axis, step in enumerate(steps) if step is Step.ANY]
            if strides := ", ".join(f"s{index}_{axis} = box->strides[{index * rank + axis}]" for axis in axes):
                self._line(f"const int64_t {strides};")

    def _scratch(self) -> None:
        plan = self.plan
        if plan.has_columns and (plan.reductions or plan.kept_columns):
            with self._block("struct", " *const columns = box->scratch;"):
                for value in plan.reductions:
                    self._line(f"total_{self._reduction(value)} total{value}[{plan.block} / LANES];")
                for value in plan.kept_columns:
                    self._line(f"{self._type(value)} v{value}[{plan.block} / LANES];")
            self._line('_Static_assert(sizeof *columns <= SCRATCH_BYTES, "a block of columns must fit the scratch");')
        if self.saved:
            fields = " ".join(f"{self._type(value)} v{value};" for value in self.saved)
            vectors = " * ".join([f"(n{self.last} + LANES - 1) / LANES", *(f"n{axis}" for axis in plan.swept[:-1])])
            self._line(f"struct {{ {fields} }} *const row = box->scratch;")
            self._line(f"const int row_fits = {vectors} * sizeof *row <= SCRATCH_BYTES;")

    def _row_passes(self) -> None:
        plan = self.plan
        for number, each in enumerate(plan.passes):
            for value in each.reductions:
                self._line(f"total_{self._reduction(value)} total{value} = start_{self._reduction(value)}();")
            self._sweep(each)
            for value in each.reductions:
                self._line(f"MERGE_ROW(box, total{value}, merge_{self._reduction(value)});")
            self._define(value for value in sorted(plan.per_row) if self.kernel.depths[value] == number + 1)
        self._final_stores()

    def _column_passes(self) -> None:
        for depth, each in enumerate(self.plan.passes):
            self._between_column_passes(depth, each.reductions)
            self._sweep(each)
            for value in each.reductions:
                self._line(f"MERGE_COLUMNS(box, columns->total{value}, n{self.last}, merge_{self._reduction(value)});")
        if self.plan.final_stores:
            self._between_column_passes(len(self.plan.passes), [])

    def _between_column_passes(self, depth: int, starting: list[int]) -> None:
        """Computes the per-column values that are known after `depth` passes, and empties the next accumulators."""
        plan = self.plan
        values = [value for value in sorted(plan.per_column) if self.kernel.depths[value] == depth]
        is_final = depth == len(plan.passes)
        if not (values or starting or is_final):
            return
        with self._loops([self.last], []):
            read = [arg for value in values if value not in plan.reductions for arg in self.kernel.body[value].args]
            read += [store.value for store in plan.final_stores if is_final]
            self._fetch_columns(set(read).difference(values))
            self._define(values)
            for value in values:
                if value in plan.kept_columns:
                    self._line(f"columns->v{value}[j] = v{value};")
            for value in starting:
                self._line(f"columns->total{value}[j] = start_{self._reduction(value)}();")
            if is_final:
                self._final_stores()

    def _sweep(self, each: Pass) -> None:
        kernel, plan = self.kernel, self.plan
        inputs = [kernel.body[value].args[0] for value in each.reductions]
        # What stands in for a fetched value when the row does not fit may need values from the outer loops.
        hoisted = [value for value in plan.needed(each.values, plan.per_element) if not self._is_innermost(value)]
        with ExitStack() as stack:
            if len(plan.passes) > 1:
                stack.enter_context(self._block(""))
            if each.saved or each.fetched:
                self._line("int64_t j = 0;")
            stack.enter_context(self._loops(range(plan.swept[0], kernel.rank), hoisted))

            read = inputs + [arg for value in each.values for arg in kernel.body[value].args]
            self._fetch_columns(read + [store.value for store in each.stores])
            for value in filter(self._is_innermost, each.values):
                if value in each.fetched:
                    self._fetch_or_recompute(value)
                else:
                    self._define([value])
            for value in each.saved:
                self._line(f"if (row_fits) row[j].v{value} = v{value};")
            for value, source in zip(each.reductions, inputs, strict=True):
                # A dead lane of a column is never stored, so it needs no mask.
                total, lanes = (
                    (f"columns->total{value}[j]", "tail(LANES)") if plan.has_columns else (f"total{value}", "t")
                )
                self._line(f"{total} = fold_{self._reduction(value)}({total}, v{source}, {lanes});")
            for store in each.stores:
                self._store(store)
            if each.saved or each.fetched:
                self._line("j++;")

    def _fetch_columns(self, values: Collection[int]) -> None:
        for value in self.plan.kept_columns:
            if value in values:
                self._line(f"const {self._type(value)} v{value} = columns->v{value}[j];")

    def _fetch_or_recompute(self, value: int) -> None:
        *steps, _ = filter(self._is_innermost, self.plan.needed([value], self.plan.per_element))
        with self._block(f"const {self._type(value)} v{value} = row_fits ? row[j].v{value} : (", ");", gap=""):
            self._define(steps)
            self._line(f"{self._expression(value)};")

    def _final_stores(self) -> None:
        if self.plan.final_stores:
            with self._block("if (box->leader)"):
                for store in self.plan.final_stores:
                    self._store(store)

    def _store(self, store: Store) -> None:
        dtype, steps = self.kernel.operands[store.operand]
        suffix, address = _SUFFIXES[dtype], self._address(store.operand)
        if steps[-1] is Step.ANY:
            self._line(f"scatter_{suffix}({address}, s{store.operand}_{self.last}, v{store.value}, t);")
        else:
            self._line(f"store_{suffix}({address}, v{store.value}, {'t' if steps[-1] else 'tail(1)'});")

    def _define(self, values: Iterable[int]) -> None:
        for value in values:
            self._line(f"const {self._type(value)} v{value} = {self._expression(value)};")

    def _expression(self, value: int) -> str:
        instr = self.kernel.body[value]
        prim, suffix = instr.prim, _SUFFIXES[instr.dtype]
        if prim == "load":
            step, address = self.kernel.operands[instr.slot].steps[-1], self._address(instr.slot)
            if step is Step.ANY:
                return f"gather_{suffix}({address}, s{instr.slot}_{self.last}, t)"
            return f"load_{suffix}({address}, t)" if step else f"splat_{suffix}(*({address}))"
        if prim == "scalar":
            return f"splat_{suffix}(box->scalars[{instr.slot}].{'real' if instr.dtype.is_float else 'whole'})"
        if prim == "const":
            return f"splat_{suffix}({_literal(instr)})"
        if prim in REDUCTIONS:
            name = self._reduction(value)
            return (
                f"lanes_{name}(columns->total{value}[j])" if self.plan.has_columns else f"across_{name}(total{value})"
            )
        source = _SUFFIXES[self.kernel.body[instr.args[0]].dtype]
        function = (
            f"cast_{source}_{suffix}" if prim == "cast" else f"{prim}_{source if prim in COMPARISONS else suffix}"
        )
        return f"{function}({', '.join(f'v{arg}' for arg in instr.args)})"

    def _address(self, operand: int) -> str:
        terms = [f"p{operand}"]
        for axis, step in enumerate(self.kernel.operands[operand].steps):
            if step:
                terms.append(f"i{axis}" if step is Step.UNIT else f"i{axis} * s{operand}_{axis}")
        return " + ".join(terms)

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
                i, n = f"i{axis}", f"n{axis}"
                if axis < self.last:
                    stack.enter_context(self._block(f"for (int64_t {i} = 0; {i} < {n}; {i}++)"))
                else:
                    start, step = (", j = 0", ", j++") if self.plan.has_columns else ("", "")
                    stack.enter_context(self._block(f"for (int64_t {i} = 0{start}; {i} < {n}; {i} += LANES{step})"))
                    self._line(f"const tail_t t = tail({n} - {i});")
                self._define(value for value in values if self.kernel.spans[value].bit_length() == axis + 1)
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
