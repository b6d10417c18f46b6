"""Estimates of time, from counts and constants. No clock is read, so a program makes the same choices on every run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod

from npufuse.ir.prims import cost
from npufuse.ir.stage import Node, Stage


@dataclass(frozen=True, eq=False)
class Costs:
    """One backend's constants, in seconds."""

    byte: float  # To read or write one byte of main memory.
    addition: float  # For one element of a primitive whose `prims.cost` is 1.
    launch: float  # To start one generated kernel.
    eager_op: float  # To start one of PyTorch's kernels.
    build: float  # To compile one kernel.
    cache_bytes: int = 0  # A kernel that moves fewer bytes than this finds them in the cache,
    cached_byte: float = 0.0  # and each then takes this long.
    fresh_byte: float = 0.0  # What the first write to a large new allocation adds, in page faults.
    primitives: Mapping[str, float] = field(default_factory=dict)  # Where `prims.cost` is wrong for this backend.
    faster_alone: frozenset[str] = frozenset()  # The ops whose generated kernel beats PyTorch's with nothing fused.
    vendor_is_memory_bound: bool = False  # Whether PyTorch's kernels are taken to hide all their arithmetic.

    def seconds(self, nbytes: int, additions: int) -> float:
        """How long one kernel runs. Its arithmetic and its transfers overlap."""
        return max(nbytes * (self.cached_byte if nbytes < self.cache_bytes else self.byte), additions * self.addition)


def additions(nodes: Iterable[Node]) -> int:
    """The arithmetic of the stages among these nodes."""
    stages = [node for node in nodes if isinstance(node, Stage)]
    return sum([prod(stage.shape) * sum([cost(instr.prim) for instr in stage.body]) for stage in stages])
