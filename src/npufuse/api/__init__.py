"""What users call to fuse their programs and to declare their own ops."""

from npufuse.api.block import Fused, Fusion, eager, flush, fusion

__all__ = ["Fused", "Fusion", "eager", "flush", "fusion"]
