"""The few causes of lost time that have a sure remedy. Each remedy has a test that follows it."""

from collections import Counter

from npufuse.refusal import Aside, Flush, Refusal

LEAST_SHARE = 0.05  # Of the block's time. Anything smaller is worth no advice.
MOST_ADVICE = 2
COMPILING = "the program waited for a compiler"

_REMEDIES: dict[str, str] = {
    COMPILING: "Run it again: the kernels are in the cache now.",
    Refusal.DISABLED: "Leave those options out.",
    Refusal.LEVEL: "Use level=2.",
    Refusal.NOT_CONTIGUOUS: "Use level=2.",
    Refusal.BUILD_FAILED: "`python -m npufuse doctor` checks the compiler and the cache.",
    Aside.UNGUARDED: "Mend what it names.",
    Flush.HOST_READ: "Keep the values as tensors, and read them once.",
}


def advise(seconds: Counter[str], total: float) -> list[str]:
    """seconds: by cause."""
    causes = [(cause, taken / total) for cause, taken in seconds.most_common() if cause in _REMEDIES]
    return [
        f"{share:.0%} of the time: {cause}. {_REMEDIES[cause]}"
        for cause, share in causes[:MOST_ADVICE]
        if share >= LEAST_SHARE
    ]
