"""Shows or clears the kernel cache."""

from npufuse.backends import cache
from npufuse.cli import UsageError


def summary() -> str:
    entries, nbytes = cache.usage()
    return f"{cache.directory()}: {entries} kernels, {nbytes / 2**20:.1f} of at most {cache.MAX_BYTES / 2**20:.0f} MiB"


def main(action: str | None, clear: bool) -> int:
    try:
        if clear or action == "clear":
            before = cache.usage().entries
            cache.clear()
            print(f"Removed {before} kernels.")
        print(summary())
    except OSError as error:
        raise UsageError(f"cannot use the cache at {cache.directory()}: {error}") from None
    return 0
