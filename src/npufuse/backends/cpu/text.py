"""Writes the statements of a kernel's C: its values, loads and stores. render.py puts loops around them.

In the text, `vN` is value N of the body, `pN` points at operand N, and axis N has size `nN` and index `iN`.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from npufuse.backends.cpu.passes import Passes
from npufuse.backends.cpu.rounding import Rounding, roundings
from npufuse.ir.kernel import READS, Instr, Kernel, Stride
from npufuse.ir.prims import BF16, COMPARISONS, F32, I64, REDUCTIONS, DType

SUFFIXES = dict(zip(DType, ("bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"), strict=True))


class Text:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.passes, self.last = kernel, Passes(kernel), kernel.rank - 1
        self.way = 0  # Which of the vectors that the innermost loop takes at a time is being written.
        self.tail = "t"  # The live lanes, in the loop that is being written.
        self.accumulates_in_memory = self.passes.has_columns
        self.is_alternating = False  # Whether that loop knows each stride along the last axis to be 0, 1 or 2.
        self._roundings = roundings(kernel)
        self._arguments_read = {arg for instr in kernel.body for arg in instr.args}
        self._lines: list[str] = []
        self._indent = 0

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"

    def line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)

    @contextmanager
    def block(self, head: str = "", end: str = "", gap: str = " ") -> Iterator[None]:
        self.line(f"{head}{gap}{{".lstrip())
        self._indent += 1
        yield
        self._indent -= 1
        self.line(f"}}{end}")

    def ways(self, count: int) -> Iterator[int]:
        """Repeats what the caller writes, once for each vector that the innermost loop takes at a time."""
        for way in range(count):
            self.way = way
            yield way
        self.way = 0

    def define(self, values: Iterable[int]) -> None:
        for value in values:
            self.assign(value, self.expression(value))

    def assign(self, value: int, expression: str) -> None:
        self.line(f"const {self.type(value)} {self.name(value)} = {expression};")

    def write(self, operand: int, value: str) -> None:
        dtype, steps = self.kernel.operands[operand]
        suffix, address = SUFFIXES[dtype], self.address(operand)
        if steps[-1] is Stride.ANY:
            self.line(f"scatter_{suffix}({address}, {self.step(operand)}, {value}, {self.tail});")
        elif operand in self.passes.streamed:
            self.line(f"stream_{suffix}({address}, {value}, {self.tail}, streams);")
        else:
            self.line(f"store_{suffix}({address}, {value}, {self.tail if steps[-1] else 'tail(1)'});")

    def expression(self, value: int) -> str:
        instr = self.kernel.body[value]
        prim, suffix = instr.prim, SUFFIXES[instr.dtype]
        if prim in READS:
            return self._read(instr)
        if prim == "scalar":
            function = "scalar_f32" if instr.dtype is F32 else f"splat_{suffix}"
            return f"{function}(box->scalars[{instr.slot}].{'real' if instr.dtype.is_float else 'whole'})"
        if prim == "const":
            return f"splat_{suffix}({_literal(instr)})"
        if prim in REDUCTIONS:
            return (
                f"{'lanes' if self.passes.has_columns else 'across'}_{self.reduction(value)}({self.accumulator(value)})"
            )
        source = SUFFIXES[self.kernel.body[instr.args[0]].dtype]
        function = f"{prim}_{source if prim in COMPARISONS else suffix}"
        if prim == "cast" and instr.dtype is BF16:
            return self._rounded(value, instr.args[0])
        if prim == "exp" and self._is_at_most_zero(instr.args[0]):
            function = f"exp_to_one_{suffix}"
        function = f"cast_{source}_{suffix}" if prim == "cast" else function
        return f"{function}({', '.join(map(self.name, instr.args))})"

    def _is_at_most_zero(self, value: int) -> bool:
        """Knows the two ways in which formulas keep exp from overflowing: x - max(x), and -|x|."""
        body, (prim, _, args, _) = self.kernel.body, self.kernel.body[value]
        if prim == "sub":
            return body[args[1]].prim == "reduce_max" and body[args[1]].args == args[:1]
        return prim == "neg" and body[args[0]].prim == "abs"

    def _rounded(self, value: int, source: int) -> str:
        how = self._roundings[source]
        rounded = f"{str(how.name).lower()}_f32_bf16({self.name(source)})"
        return f"clean_bf16({rounded})" if how is not Rounding.EXACT and value in self._arguments_read else rounded

    def step(self, operand: int) -> str:
        """The operand's stride along the last axis."""
        stride = self.kernel.operands[operand].strides[-1]
        if stride is not Stride.ANY:
            return str(int(stride))
        return "2" if self.is_alternating and operand in self.passes.alternating else f"s{operand}_{self.last}"

    def _read(self, instr: Instr) -> str:
        suffix, address = SUFFIXES[instr.dtype], self.address(instr.slot)
        stride = self.kernel.operands[instr.slot].strides[-1]
        step = self.step(instr.slot)
        if instr.prim == "iota":
            return f"IOTA({suffix}, {address}, {step})"
        if instr.prim == "take":
            (offset,) = instr.args
            offset_suffix, offsets = SUFFIXES[self.kernel.body[offset].dtype], self.name(offset)
            if self.is_innermost(offset):
                bits = 8 * instr.dtype.size
                return f"TAKE({suffix}, {bits}, {offset_suffix}, {address}, {step}, {offsets}, {self.tail})"
            address += f" + LANES_AS_ARRAY({offset_suffix}, {offsets})[0]"
        if stride is Stride.ANY:
            return f"gather_{suffix}({address}, {step}, {self.tail})"
        return f"load_{suffix}({address}, {self.tail})" if stride else f"splat_{suffix}(*({address}))"

    def address(self, operand: int) -> str:
        terms = [f"p{operand}"]
        for axis, step in enumerate(self.kernel.operands[operand].strides):
            index = f"(i{axis} + {self.way} * LANES)" if self.way and axis == self.last else f"i{axis}"
            stride = self.step(operand) if axis == self.last else f"s{operand}_{axis}"
            if step:
                terms.append(index if step is Stride.UNIT else f"{index} * {stride}")
        return " + ".join(terms)

    def name(self, value: int) -> str:
        return f"v{value}_{self.way}" if self.way and self.is_innermost(value) else f"v{value}"

    @property
    def slot(self) -> str:
        """The number of the vector within its row."""
        return f"j + {self.way}" if self.way else "j"

    def type(self, value: int) -> str:
        return f"v_{SUFFIXES[self.kernel.body[value].dtype]}"

    def reduction(self, value: int) -> str:
        """Its name in include/accumulators.h."""
        instr = self.kernel.body[value]
        return f"{instr.prim.removeprefix('reduce_')}_{SUFFIXES[instr.dtype]}"

    def accumulator(self, value: int) -> str:
        return f"columns->a{value}[{self.slot}]" if self.accumulates_in_memory else f"a{value}"

    def is_innermost(self, value: int) -> bool:
        return bool(self.kernel.spans[value] >> self.last)


def _literal(instr: Instr) -> str:
    number = instr.number
    if math.isnan(number):
        return '__builtin_nan("")'
    if math.isinf(number):
        return "__builtin_inf()" if number > 0 else "-__builtin_inf()"
    return "INT64_MIN" if instr.dtype is I64 and number == -(2**63) else repr(number)
