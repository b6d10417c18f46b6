"""Measures the tables of docs/performance.md, and prints them in Markdown. Run it on an otherwise idle machine.

Each row has a process of its own, and empty kernel caches. The models are downloaded on first use.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from publish import ROOT, Rows, markdown, publish

# npufuse gives its large results huge pages, and memory that is already mapped. With these, PyTorch's get both too.
LIKE_FOR_LIKE = {"THP_MEM_ALLOC_ENABLE": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


class Table(NamedTuple):
    module: str
    members: str  # The name of the module's programs.
    heading: str  # Of the first column.
    peers: tuple[str, ...] = ()
    is_race: bool = True  # Otherwise each member measures itself, and yields rows.
    is_whole: bool = True  # It runs with the allocators as users have them. Otherwise it runs like for like.
    rounds: int = 9


TABLES = {
    "models": Table("models", "MODELS", "Job", rounds=7),
    "programs": Table("programs", "PROGRAMS", "Program", rounds=15),
    "blocks": Table("blocks", "BLOCKS", "Block", ("Inductor",), is_whole=False, rounds=15),
    "hard-blocks": Table("blocks", "HARD_BLOCKS", "Block", ("Inductor",), is_whole=False, rounds=15),
    "compiled": Table("models", "COMPILED", "Job", ("npufuse backend", "Inductor"), rounds=7),
    "kernels": Table("memory_bound", "FIGURES", "Work", is_race=False, is_whole=False),
    "host": Table("host", "FIGURES", "Work", is_race=False),
}


def _members(table: Table) -> dict[str, Callable[..., Any]]:
    found = getattr(import_module(table.module), table.members)
    return found if isinstance(found, dict) else {member.__name__: member for member in found}


def _names(table: Table) -> list[str]:
    return list(_members(table))


def _measure(table: Table, name: str) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NPUFUSE_CACHE_DIR"] = folder
        if table.is_whole:  # Only then is the wait reported, and Inductor's is long.
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "inductor")
        member = _members(table)[name]
        if not table.is_race:
            return dict(member())
        return {name.replace("_", " "): import_module("race").race(member, table.peers, table.rounds, table.is_whole)}


def _isolated(start: str, function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        return pool.submit(function, *args).result()


def _rows(table: Table, word: str) -> Rows:
    # Imported once for all rows, and so part of no contender's wait.
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torch._inductor.compile_fx", "npufuse.api"])
    rows: Rows = {}
    for member in _isolated("forkserver", _names, table):
        if word.strip().lower().replace(" ", "_") in member:
            rows |= (measured := _isolated("forkserver", _measure, table, member))
            print(measured, file=sys.stderr, flush=True)
    return rows


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", type=str.lower, help=f"{', '.join(TABLES)}; default: all")
    parser.add_argument("-k", default="", metavar="WORD", help="only the rows whose function's name holds this word")
    parser.add_argument("--rounds", type=int, choices=range(1, 1001), metavar="N", help="timed calls of each contender")
    parser.add_argument(
        "--like-for-like",
        action=argparse.BooleanOptionalAction,
        help="give PyTorch huge pages and mapped memory too; default: for blocks and kernels",
    )
    parser.add_argument("--compiled", action=argparse.BooleanOptionalAction, help='torch.compile(backend="npufuse")')
    parser.add_argument("--inductor", action=argparse.BooleanOptionalAction, help="plain torch.compile")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="for JSON; default: %(default)s")
    parser.add_argument("--publish", action="store_true", help="write the tables and the chart into the manual")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(TABLES):
        parser.error(f"there is no table {unknown.pop()!r}. The choices are: {', '.join(TABLES)}")
    if arguments.publish and (arguments.k or arguments.like_for_like is not None):
        parser.error("--publish takes whole tables, with their own allocator settings")
    return arguments


def main() -> None:
    arguments = _arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.tables or TABLES:
        table, asked = TABLES[name], {"npufuse backend": arguments.compiled, "Inductor": arguments.inductor}
        peers = tuple(peer for peer, is_on in asked.items() if (peer in table.peers if is_on is None else is_on))
        table = table._replace(peers=peers, rounds=arguments.rounds or table.rounds)
        is_level = not table.is_whole if arguments.like_for_like is None else arguments.like_for_like
        with patch.dict(os.environ, LIKE_FOR_LIKE if is_level else {}):  # A process reads these as it starts.
            rows = _isolated("spawn", _rows, table, arguments.k)
        if not rows:
            print(f"{name}: no row's name holds {arguments.k!r}", file=sys.stderr)
            continue
        text = markdown(table.heading, rows)
        print(f"\n{name}\n\n{text}\n", flush=True)
        (arguments.out / f"{name}.json").write_text(json.dumps(rows, indent=1))
        if arguments.publish:
            publish(name, text)
        if name == "models":
            import_module("chart").draw(rows, (ROOT / "docs" if arguments.publish else arguments.out) / "speed.svg")


if __name__ == "__main__":
    main()
