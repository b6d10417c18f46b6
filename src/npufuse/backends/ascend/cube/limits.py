"""What the cube cores can take of a product and its epilogue."""

from npufuse.ir.cube import CubeLimits
from npufuse.ir.prims import BF16, F16

TILE_SIDE = 128  # `tileSide` in prelude/cube.h.
# The copy into L1 has 16 bits for a pitch, and a copy to or from the unified buffer has 32 for a gap.
LIMITS = CubeLimits(frozenset({F16, BF16}), TILE_SIDE, longest_pitch=2**16 - 1, longest_gap=2**32 - 1)
