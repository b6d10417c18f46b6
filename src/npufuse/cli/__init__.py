"""The command line. Each command imports what it needs, so that `doctor` works where torch does not."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from npufuse.settings import OPTIONS
from npufuse.version import __version__

_SCRIPT_COMMANDS = {
    "run": "run a script fused, and print the report",
    "compare": "run a script fused and then in eager, and print both times and both peaks of memory",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m npufuse")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    for name, purpose in _SCRIPT_COMMANDS.items():
        command = commands.add_parser(name, help=purpose, argument_default=argparse.SUPPRESS)
        for option in OPTIONS.values():
            action = f"store_{str(not option.default).lower()}" if isinstance(option.default, bool) else "store"
            command.add_argument(option.flag, dest=option.name, action=action, help=option.meaning.replace("`", ""))
        command.add_argument("--json", dest="json_file", metavar="FILE", help="also write the figures to this file")
        command.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as in `python -m`")
        command.add_argument("script", nargs=argparse.PARSER, metavar="SCRIPT [ARGS]")

    cache = commands.add_parser("cache", help="show the kernel cache, or clear it")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), type=lambda text: text.strip().lower())
    cache.add_argument("--clear", action="store_true", help="the same as `cache clear`")

    doctor = commands.add_parser("doctor", help="say what is present or missing, and how to mend it")
    doctor.add_argument("--selftest", action="store_true", help="also check and time each available backend")
    return parser


def main(argv: Sequence[str]) -> int:
    arguments = vars(_parser().parse_args(argv))
    command = import_module(f"npufuse.cli.{arguments.pop('command')}")
    try:
        return command.main(**arguments)
    except UsageError as error:
        print(f"npufuse: {error}", file=sys.stderr)
        return 2


class UsageError(Exception):
    """Printed without a traceback."""


def output_file(name: str) -> Path:
    """Empties the file, so that a bad path fails before a long job and an old result never passes for a new one."""
    try:
        path = Path(name).expanduser().absolute()  # The script may change the working directory.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
    except (OSError, RuntimeError) as error:  # Also an unknown `~user`.
        raise UsageError(f"cannot write to {name!r}: {error}") from None
    return path
