"""Lowers a call to what it means on its device."""

from typing import Any

from npufuse.ir.expr import Array, Scalar
from npufuse.ir.prims import DType
from npufuse.ir.trace import Trace
from npufuse.ir.view import Shape
from npufuse.lowering.infer import require
from npufuse.lowering.registry import Declaration
from npufuse.refusal import Refusal, Refused
from npufuse.torch_private import parameters_of


class DeviceTrace(Trace):
    """A trace that applies its device's rule for each op. So every lowering can be written to the CPU's meaning."""

    _is_row_major = False  # The arguments are made before any rule applies, and keep their strides.

    def array(self, shape: Shape, dtype: DType, strides: Shape | None = None) -> Array:
        return super().array(shape, dtype, None if self._is_row_major else strides)

    def check_indices(self, indices: Array, low: int, high: float, ignored: Scalar | int | None = None) -> None:
        """A check would wait for a device whose own op does not, and only that op knows what a bad index gives."""
        require(self.conventions.checks_indices, Refusal.DEVICE_MEANING)
        super().check_indices(indices, low, high, ignored)

    def lower(self, declaration: Declaration, values: list[Any]) -> Any:
        """`values` has one entry for each parameter of the declared op."""
        parameters, rule = parameters_of(declaration.op), self.conventions.rule_for(declaration.op)
        given = rule.translate({each.name: v for each, v in zip(parameters, values, strict=True)})
        if given is None:
            raise Refused(Refusal.DEVICE_MEANING)
        self._is_row_major = rule.is_row_major
        keywords = {each.name: given.pop(each.name) for each in parameters if each.is_keyword}
        return declaration.lower(self, *given.values(), **keywords)
