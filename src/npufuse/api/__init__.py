"""What users call to fuse their programs and to declare their own ops."""

from npufuse.api.block import Fused, Fusion, flush, fusion

__all__ = ["Fused", "Fusion", "flush", "fusion"]
