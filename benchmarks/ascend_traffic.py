"""Counts the memory traffic of each block as Ascend C on the simulator, beside that of its unfused ops.

    python benchmarks/ascend_traffic.py [-k WORD]

These are counts. They say nothing about time on a device.
"""

import argparse
import math
from typing import Any, NamedTuple

import torch
from blocks import BLOCKS, Step

import npufuse
from npufuse.backends.ascend.simulator.runtime import SimulatedRuntime, collect_counts
from npufuse.torch_private import DispatchMode, flatten

CORES = SimulatedRuntime().vector_cores
MIB = 1 << 20


class Traffic(NamedTuple):
    unfused_ops: int
    unfused_bytes: int  # Each op reads its arguments once and writes its results once.
    least_bytes: int  # The block's inputs, and the results that outlive it.
    launches: int
    eager_ops: int  # Those that were left unfused. Their traffic is in none of the counts below.
    fused_bytes: int
    mean_transfer: float
    imbalance: float  # The bytes of each launch's busiest core, over the mean of all cores, idle ones included.
    vector_instructions: int
    scalar_accesses: int
    peak_on_chip: int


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
        if written and "empty" not in name:
            self.ops += 1
            self.bytes += sum(map(_distinct_bytes, read + written))
            self.inputs |= {key: size for key, size in _storages(read).items() if key not in self.made}
        return result


def measure(step: Step) -> Traffic:
    step()  # An optimizer makes its state in its first step.
    with _UnfusedCounter() as unfused:
        results = step()
    least = sum(unfused.inputs.values()) + sum((unfused.updated | _storages(_tensors(results))).values())
    with collect_counts() as launches, npufuse.fusion(backend="ascend-sim") as report:
        results = step()  # A result that nothing holds would not be written.
    moved = sum(counts.bytes_read + counts.bytes_written for counts in launches)
    return Traffic(
        unfused_ops=unfused.ops,
        unfused_bytes=unfused.bytes,
        least_bytes=least,
        launches=len(launches),
        eager_ops=report.ops_eager,
        fused_bytes=moved,
        mean_transfer=moved / sum(counts.transfers for counts in launches),
        imbalance=sum(max(counts.work) for counts in launches) * CORES / moved,
        vector_instructions=sum(counts.vector_instructions for counts in launches),
        scalar_accesses=sum(counts.scalar_accesses for counts in launches),
        peak_on_chip=max(counts.peak_ub_bytes for counts in launches),
    )


def _cells(name: str, traffic: Traffic) -> dict[str, object]:
    return {
        "Block": name,
        "Unfused ops": traffic.unfused_ops,
        "Unfused MiB": f"{traffic.unfused_bytes / MIB:.1f}",
        "Launches": traffic.launches,
        "Ops left eager": traffic.eager_ops,
        "Fused MiB": f"{traffic.fused_bytes / MIB:.1f}",
        "Over inputs and outputs": f"{traffic.fused_bytes / traffic.least_bytes:.2f}x",
        "Mean transfer KiB": f"{traffic.mean_transfer / 1024:.1f}",
        f"Busiest of {CORES} cores over the mean": f"{traffic.imbalance:.2f}x",
        "Vector instructions": traffic.vector_instructions,
        "Scalar accesses": traffic.scalar_accesses,
        "On-chip KiB": traffic.peak_on_chip // 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", metavar="WORD", default="", help="only the blocks with this in their name")
    word = parser.parse_args().k
    names = [name for name in BLOCKS if word in name]
    if not names:
        parser.error(f"no block has {word!r} in its name; there are {', '.join(BLOCKS)}")
    for name in names:
        cells = _cells(name, measure(BLOCKS[name](lambda function: function)))
        if name == names[0]:
            print("|", " | ".join(cells), "|\n" + "|---" * len(cells) + "|")
        print("|", " | ".join(map(str, cells.values())), "|", flush=True)


if __name__ == "__main__":
    main()
