"""Where eager's ops differ from one device to the next. Lowerings read this, and never ask which device it is."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Conventions:
    """The defaults are those of PyTorch's CPU kernels."""

    contiguous_results: bool = False  # A pointwise result is row-major, whatever its operands' layout.
    wide_statistics: bool = False  # A norm's saved statistics are float32 beside 16-bit inputs.
    empty_unused_statistics: bool = True  # In evaluation, batch norm saves empty tensors rather than zeros.
