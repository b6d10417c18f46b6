"""Runs the benchmarks, each section in a process of its own, and writes a table, JSON and a chart.

    python benchmarks/run.py [SECTION ...] [--out FOLDER]

Run it on an otherwise idle machine. It downloads distilgpt2 and SmolLM2-135M, and takes about 20 minutes on two cores.
"""

import argparse
import json
import multiprocessing
import os
import platform
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import chart
import torch
from timing import Row


def _collect(function: str, *args: Any) -> list[Row]:
    module, name = function.split(".")
    return list(getattr(import_module(module), name)(*args))


def _isolated(function: str, *args: Any, **environment: str) -> list[Row]:
    with patch.dict(os.environ, environment), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_collect, function, *args).result()


def _distilgpt2() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        yield from _isolated("models.distilgpt2", NPUFUSE_CACHE_DIR=ours, TORCHINDUCTOR_CACHE_DIR=theirs)
        # A process starts only once, so the median is taken over processes.
        yield sorted(row for _ in range(5) for row in _isolated("models.warm_start", NPUFUSE_CACHE_DIR=ours))[2]


def _memory() -> Iterator[Row]:
    for name, batch in (("distilbert/distilgpt2", 4), ("HuggingFaceTB/SmolLM2-135M", 2)):
        (eager,), (fused,) = (_isolated("models.peak_memory", name, batch, fused) for fused in (False, True))
        detail = f"{fused.value:.0f} MiB against {eager.value:.0f} MiB"
        yield Row(f"peak memory, {name.partition('/')[2]} step", fused.value / eager.value, "x eager's", detail)


SECTIONS = {
    "blocks": lambda: _isolated("memory_bound.blocks"),
    # With this, torch's allocator asks for huge pages too, so what is left is the gain of fusion alone.
    "blocks-huge-pages": lambda: _isolated("memory_bound.blocks", THP_MEM_ALLOC_ENABLE="1"),
    "bandwidth": lambda: _isolated("memory_bound.bandwidth"),
    "adamw": lambda: _isolated("memory_bound.adamw"),
    "scaling": lambda: _isolated("memory_bound.scaling"),
    "new-shapes": lambda: _isolated("memory_bound.new_shapes"),
    "host": lambda: _isolated("host.per_op"),
    "break-even": lambda: _isolated("host.break_even"),
    "distilgpt2": _distilgpt2,
    "autocast": lambda: _isolated("models.autocast"),
    "smollm2": lambda: _isolated("models.smollm2"),
    "generate": lambda: _isolated("models.generate"),
    "memory": _memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", type=str.lower, help=", ".join(SECTIONS))
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}. The choices are: {', '.join(SECTIONS)}")
    arguments.out.mkdir(parents=True, exist_ok=True)

    machine = f"torch {torch.__version__}, {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    results: dict[str, Any] = {"machine": f"{machine}, {torch.get_num_threads()} threads"}
    print(results["machine"])
    for section in arguments.sections or SECTIONS:
        print(f"\n{section}", flush=True)
        rows = list(SECTIONS[section]())
        for name, value, unit, detail in rows:
            print(f"  {name:50}{value:8.3g} {unit:30}{detail}", flush=True)
        results[section] = [row._asdict() for row in rows]
        (arguments.out / "results.json").write_text(json.dumps(results, indent=1))
        if section == "blocks":
            chart.draw(rows, arguments.out / "speed.svg")


if __name__ == "__main__":
    main()
