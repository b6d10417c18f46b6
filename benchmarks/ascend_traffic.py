"""Prints the time model's figures for each block as Ascend C on a 910B3, and for single ops.

    python benchmarks/ascend_traffic.py [-k WORD]

The simulator works them out from the vendor's published rates. They are a model: nothing here has run on a device.
"""

import argparse
import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from blocks import BLOCKS, Step

import npufuse
from npufuse.backends.ascend.limits import COSTS
from npufuse.backends.ascend.rates import LAUNCH_SECONDS, Chip
from npufuse.backends.ascend.simulator.runtime import collect_counts
from npufuse.refusal import Refusal
from npufuse.torch_private import DispatchMode, flatten

CHIP = Chip()
OPS = {
    "tanh": torch.tanh,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu_erf": F.gelu,
    "sin": torch.sin,
    "pow": lambda x: x**1.7,
    "softmax": partial(F.softmax, dim=-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "transpose": lambda x: x.t().contiguous(),
}


class Traffic(NamedTuple):
    unfused_ops: int
    unfused_bytes: int  # Each op reads its arguments once and writes its results once.
    unfused_byte_seconds: float  # The mean time of those bytes, if each op finds as many in the L2 cache as fit.
    least_bytes: int  # The block's inputs, and the results that outlive it.
    launches: int
    eager_ops: int  # Those that were left unfused. Their traffic is in none of the counts below.
    fused_bytes: int
    mean_transfer: float
    scalar_accesses: int
    seconds: float
    vector_seconds: float  # How long the busiest core's vector unit works.
    conflicts: float  # The share of repeats that wait for a bank.

    @property
    def memory_seconds(self) -> float:
        """What a perfect kernel would take: one launch, and the least bytes at the full bandwidth."""
        return LAUNCH_SECONDS + self.least_bytes / CHIP.bandwidth

    @property
    def unfused_seconds(self) -> float:
        """A floor for the vendor's kernels: the same bytes from memory, and all others from L2 as far as they fit."""
        others = (self.unfused_bytes - self.least_bytes) * self.unfused_byte_seconds
        return self.memory_seconds + (self.unfused_ops - 1) * LAUNCH_SECONDS + others


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def _storages(tensors: list[torch.Tensor]) -> dict[int, int]:
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


def _distinct_bytes(tensor: torch.Tensor) -> int:
    return tensor.itemsize * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


class _UnfusedCounter(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops = self.bytes = 0
        self.seconds = 0.0
        self.made: set[int] = set()
        self.inputs: dict[int, int] = {}  # Bytes by the storage's address.
        self.updated: dict[int, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name, read = op.__name__.partition(".")[0], _tensors((args, kwargs))
        if name.endswith("_"):
            written = _tensors(args[0])
            self.updated |= {key: size for key, size in _storages(written).items() if key not in self.made}
        else:
            written = [tensor for tensor in _tensors(result) if not _storages([tensor]).keys() & _storages(read)]
            self.made.update(_storages(written))
        if any(tensor.numel() > 1 for tensor in read + written) and written and "empty" not in name:
            self.ops += 1
            self.bytes += (nbytes := sum(map(_distinct_bytes, read + written)))
            self.seconds += COSTS.seconds(nbytes, 0)
            self.inputs |= {key: size for key, size in _storages(read).items() if key not in self.made}
        return result


def measure(step: Step) -> Traffic:
    step()  # An optimizer makes its state in its first step.
    with _UnfusedCounter() as unfused:
        results = step()
    least = sum(unfused.inputs.values()) + sum((unfused.updated | _storages(_tensors(results))).values())
    # Beside NPU tensors, an optimizer's step counters stay on the host. So here single numbers are left out.
    with collect_counts() as launches, npufuse.fusion(backend="ascend-sim", min_numel=2) as report:
        results = step()  # A result that nothing holds would not be written.
    moved = sum(counts.bytes_read + counts.bytes_written for counts in launches)
    times = [counts.time for counts in launches if counts.time]
    return Traffic(
        unfused_ops=unfused.ops,
        unfused_bytes=unfused.bytes,
        unfused_byte_seconds=unfused.seconds / unfused.bytes,
        least_bytes=least,
        launches=len(launches),
        eager_ops=sum(count for (_, reason), count in report.fallbacks.items() if reason is not Refusal.TOO_SMALL),
        fused_bytes=moved,
        mean_transfer=moved / sum(counts.transfers for counts in launches),
        scalar_accesses=sum(counts.scalar_accesses for counts in launches),
        seconds=sum(time.seconds for time in times),
        vector_seconds=sum(time.vector_seconds for time in times),
        conflicts=sum(time.conflicts for time in times) / sum(time.repeats for time in times),
    )


def _step(name: str) -> Step:
    if name in BLOCKS:
        return BLOCKS[name](lambda function: function)
    return partial(OPS[name], torch.rand(1024, 4096).add(0.5).bfloat16())


def _cells(name: str, traffic: Traffic) -> dict[str, object]:
    return {
        "Block": f"`{name}`" if name in BLOCKS else f"`{name}` alone",
        "Unfused ops": traffic.unfused_ops,
        "Their floor, us": f"{traffic.unfused_seconds * 1e6:.1f}",
        "Launches": traffic.launches,
        "Ops left eager": traffic.eager_ops,
        "Memory time, us": f"{traffic.memory_seconds * 1e6:.1f}",
        "Vector time, us": f"{traffic.vector_seconds * 1e6:.1f}",
        "Modelled time, us": f"{traffic.seconds * 1e6:.1f}",
        "Over memory time": f"{traffic.seconds / traffic.memory_seconds:.2f}x",
        "Repeats in conflict": f"{traffic.conflicts:.1%}",
        "Mean transfer, KiB": f"{traffic.mean_transfer / 1024:.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", metavar="WORD", default="", help="only the blocks with this in their name")
    word = parser.parse_args().k
    names = [name for name in (*BLOCKS, *OPS) if word in name]
    if not names:
        parser.error(f"no block has {word!r} in its name; there are {', '.join((*BLOCKS, *OPS))}")
    for name in names:
        cells = _cells(name, measure(_step(name)))
        if name == names[0]:
            print("|", " | ".join(cells), "|\n" + "|---" * len(cells) + "|")
        print("|", " | ".join(map(str, cells.values())), "|", flush=True)


if __name__ == "__main__":
    main()
