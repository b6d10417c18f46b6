"""Why a call ran in PyTorch's own kernel, and why the pending calls were run. Each value is what the report prints."""

from enum import StrEnum


class Refusal(StrEnum):
    UNSUPPORTED_OP = "npufuse has no formula for this op"
    FUSED_OPTIMIZER = "an optimizer with fused=True is one pass in PyTorch already"
    TOO_SMALL = "too small to be worth fusing (min_numel)"
    ALONE = "it has nothing to fuse with, and PyTorch's kernel is as fast"
    DISABLED = "switched off by disable_ops or only_ops"
    LEVEL = "level=1 fuses only pointwise ops"
    NOT_CONTIGUOUS = "level=1 fuses only contiguous tensors"
    DEVICE = "no backend for this device, or tensors on several devices"
    CHIP = "this NPU is not an Atlas A2 or A3, or its CANN is unusable"
    PRIVATE_FORMAT = "the tensor is in a private NPU format such as NZ"
    DEVICE_MEANING = "this device's own op has a meaning that npufuse does not copy"
    GRAPH_CAPTURE = "an NPU graph is being captured"
    DTYPE = "this op is not fused in this dtype"
    HARDWARE_DTYPE = "the hardware has no instruction for this op in this dtype"
    INNER_STRIDE = "the hardware moves whole rows, and no axis is dense in every operand"
    INDEXED_LOAD = "the hardware would need a transfer for each index"
    RANK = "more axes than a kernel can loop over"
    TOO_BIG = "more operands or instructions than one kernel holds"
    MATRIX_SHAPE = "the matrices' ranks or sides are outside the matmul gate"
    EMPTY = "a tensor is empty"
    SCALAR = "a number is complex or out of the dtype's range"
    FLOAT_FOR_INTEGER = "a float is given for an integer tensor, and PyTorch must judge whether it fits"
    ARGUMENTS = "unusual or invalid arguments, which PyTorch must judge"
    MASK_INDEX = "a mask as an index selects as many elements as its values say"
    INDEX_FORM = "only accumulation is fused, with indices on the leading axes"
    FRACTIONAL = "the steps are fractional or too large for the dtype, so PyTorch's own rounding decides the result"
    INTEGER_DIVISION = "integer division must be able to raise at the call"
    OVERLAP = "the result overlaps itself or part of an operand"
    RANDOM_STREAM = "PyTorch's random stream here is not one that npufuse has reproduced"
    SHARED_MEMORY = "the memory is visible outside PyTorch (NumPy, a pointer, another process)"
    TENSOR_KIND = "not a plain strided tensor (subclass, sparse, nested, lazily negated, without memory)"
    OTHER_MODE = "another dispatch mode is underneath"
    BUILD_FAILED = "its kernel could not be built"
    PLAN_FAILED = "planning its flush failed"
    NEW_SIZES = "its sizes were new, and preparing for them would cost more than one fused call saves"
    UNTRACEABLE = "one autograd node cannot stand for it, so it runs op by op (the npufuse logger says why, at INFO)"
    STILL_BUILDING = "its kernel was still being built in the background"

    __hash__ = str.__hash__  # Enum's own hash is a Python call, and every bypassed op is counted under one of these.


class Flush(StrEnum):
    BLOCK = "a fusion block began or ended"
    REQUESTED = "npufuse.flush() was called"
    UNFUSED_OP = "an unfused op needed a pending result, or overwrote an input"
    HOST_READ = "its memory was accessed (item, print, tolist, numpy, save, native code, another thread)"
    OPAQUE = "code that npufuse cannot see into ran (a custom op, a collective, compiled code)"
    THREAD = "another block or stream needed the result, or the process forked"
    SETTING = "a global setting changed (precision, denormals)"
    STREAM = "the NPU's stream or device changed, or was waited for"
    ASIDE = "a part of the program that runs with no mode began, or one that fuses ended"
    INDEX_CHECK = "pending indices had to be checked, so that a bad one raises at the call"
    QUEUE_FULL = "the queue reached its limit of calls"
    MEMORY = "pending calls were keeping too much memory alive"

    __hash__ = str.__hash__


class Aside(StrEnum):
    """Why a part of the program ran with no mode on."""

    SMALL_OPS = "its ops are too small, or too few of them fuse, to repay capturing them"
    REQUESTED = "npufuse.eager() was used"
    UNGUARDED = "there is no storage guard, and `python -m npufuse doctor` says why"

    __hash__ = str.__hash__


class Refused(Exception):
    """Raised while a call is lowered, to leave it to PyTorch."""

    def __init__(self, reason: Refusal) -> None:
        super().__init__(reason)
        self.reason = reason
