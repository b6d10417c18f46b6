"""Runs a whole script fused and in eager, each in a process of its own, and prints what each took."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from npufuse.cli import UsageError, output_file
from npufuse.report import duration
from npufuse.settings import OPTIONS

_PEAKS = {"peak_bytes": "peak memory", "device_peak_bytes": "on the device"}


def main(script: list[str], is_module: bool = False, json_file: str | None = None, **options: Any) -> int:
    if "RANK" in os.environ:
        raise UsageError("compare runs a script twice, which one rank cannot. Use `run`, with and without --no-enabled")
    path = None if json_file is None else output_file(json_file)
    flags = [OPTIONS[name].flag + ("" if isinstance(value, bool) else f"={value}") for name, value in options.items()]
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        for side in ("fused", "eager"):  # In this order, whatever the first run leaves warm favours eager.
            file, is_eager = Path(folder, side), side == "eager"
            command = [sys.executable, "-m", "npufuse", "run", f"--json={file}", *flags, *["-m"] * is_module, *script]
            print(f"npufuse: the {side} run", file=sys.stderr, flush=True)
            status = subprocess.run(command, env=os.environ | {"NPUFUSE_DISABLE": str(int(is_eager))}).returncode
            if status or not file.stat().st_size:
                outcome = f"ended with status {status}" if status else "left by os._exit, before it could report"
                print(f"npufuse: the {side} run {outcome}, so nothing is compared", file=sys.stderr)
                return 128 - status if status < 0 else status or 1
            runs[side] = json.loads(file.read_text())
    speedup = runs["eager"]["seconds"] / runs["fused"]["seconds"]
    print(*(_line(side, runs[side]) for side in ("eager", "fused")), sep="\n")
    print(f"Fused, the whole script ran at {speedup:.2f}x eager's speed, in one run of each.")
    if runs["fused"]["compiles"]:
        print(f"That includes {duration(runs['fused']['compile_seconds'])} of compiling, which the next run is spared.")
    if path:
        path.write_text(json.dumps(runs | {"speedup": speedup}, indent=1) + "\n")
    return 0


def _line(side: str, run: dict[str, Any]) -> str:
    peaks = [f"{label} {run[key] / 2**20:,.0f} MiB" for key, label in _PEAKS.items() if run[key]]
    return f"{side}: {', '.join([duration(run['seconds']), *peaks])}"
