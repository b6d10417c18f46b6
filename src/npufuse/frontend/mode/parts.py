"""Decides in which parts of a program the mode is worth its price.

Any dispatch mode more than doubles the host's time for an op. So each part of a program (a block, a module call, a
backward pass, an optimizer step) keeps an account: what its kernels saved, less what the mode cost. A part that loses
steps aside, which is to say that it runs with no mode on, and is tried again now and then. The account is made of
counts and constants, so a program takes the same decisions on every run.
"""

from collections.abc import Hashable
from math import ceil
from typing import Any

from npufuse.graph.calls import Call

# The host's seconds, on the machine of `CpuBackend.costs`. Only their ratios to those matter. They are those of whole
# models, where the kernels between two ops evict the interpreter from the cache, and so about twice a tight loop's.
EAGER_OP = 4e-6  # For an op with no mode on.
SEEN_OP = 1e-5  # What the mode adds to that.
CAPTURED_CALL = 1.4e-5  # What capture adds in turn,
CAPTURED_BUFFER = 2e-6  # and for each of the call's buffers.
FLUSH = 8e-5
CUT = 1.5e-4  # To change the mode while calls are pending: a flush, and the fusion that is lost across it.
GUARDS = 2.5e-4  # To install and remove them.
HOOKS = 1e-4  # Likewise for those that tell of parts.

CALLS_PER_VERDICT = 3
LOOK_SHARE = 0.006  # Of the time of a part that has stepped aside, what goes to trying it again,
GLANCE_SHARE = 0.005  # and what goes to watching it for new parts.
MIN_WAIT, MAX_WAIT, MAX_GLANCE_PERIOD = 16, 1024, 32  # In calls.
MAX_CHILDREN = 1024


class Part:
    """One part of a program at one class of sizes. It holds the parts that are called from it."""

    def __init__(self, name: str, entry_seconds: float = 0.0) -> None:
        self.name = name
        self.entry_seconds = entry_seconds  # The fixed cost of a call in which anything fuses.
        self.children: dict[Hashable, Part] = {}
        self.holds_blocks = False  # Other blocks or compiled graphs have run in it, and report to its block.
        self.hides_sizes = False  # Its arguments say little of its work, so it watches its children even when idle.
        self.owner: Any = None  # A weak reference to its module or optimizer, since the key holds only an `id`.

        # The account, of the calls in which the mode was on. It leaves out the children's ops.
        self.calls = 0.0
        self.ops = 0.0
        self.balance = 0.0  # The seconds that its kernels saved, less those that capturing and flushing took.
        self.traffic_seconds = 0.0  # What eager would have needed for the bytes of its captured calls.
        self.pending_seconds = 0.0  # The same for those that are pending. Until they run, it all counts as saved.
        self.visits = 0.0  # How often it was called during the calls in its parent's account.
        self._calls_until_verdict = CALLS_PER_VERDICT

        # The verdict. Seconds are for one call, children included.
        self.advantage = 0.0  # Of having the mode on for its own ops.
        self.saving = 0.0  # If it and its children each take the better choice.
        self.eager_seconds = 0.0  # A lower bound.
        self.look_seconds = 0.0  # What is lost by having the mode on, for one call of it and of each child.
        self.is_idle = False  # Nothing in it is worth fusing, so its children need not be told apart either.
        self._glance_period = 1
        self.wait = 0  # For this many more calls it steps aside.

    def child(self, key: Hashable, name: str, entry_seconds: float = 0.0) -> "Part":
        """Adds a part that was not known."""
        if len(self.children) >= MAX_CHILDREN:
            del self.children[next(iter(self.children))]
        self.children[key] = part = Part(name, entry_seconds)
        return part

    def begin(self) -> bool:
        """Counts a call, and says whether the mode is to be on for it."""
        if self._calls_until_verdict <= 0:
            self._judge()
        if self.wait:
            self.wait -= 1
            return False
        if self.is_idle:
            self._wake()
        self.calls += 1
        self._calls_until_verdict -= 1
        return True

    @property
    def expects_children(self) -> bool:
        """A block that has called no part so far looks for one only in the first call of each verdict."""
        return bool(self.children) or self.calls <= 1 or self._calls_until_verdict == CALLS_PER_VERDICT - 1

    @property
    def is_glanced_at(self) -> bool:
        """Whether this call of an idle block watches for parts that it has not met, such as one with larger inputs."""
        return bool(self.children) and self.wait % self._glance_period == 0

    def skips_block(self) -> bool:
        """Counts a call of an idle block and returns True, if that call needs no block at all."""
        if not (self.is_idle and self.wait) or self.holds_blocks:
            return False
        if self.children and (self.wait - 1) % self._glance_period == 0:
            return False
        self.wait -= 1
        return True

    def _judge(self) -> None:
        calls = max(self.calls, 1.0)
        own = (self.balance + self.pending_seconds - self.ops * SEEN_OP) / calls
        self.advantage, self.saving, self.look_seconds = own, 0.0, max(-own, 0.0) + self.entry_seconds
        self.eager_seconds = (self.ops * EAGER_OP + self.traffic_seconds) / calls
        for child in list(self.children.values()):
            if child.calls and child._calls_until_verdict < CALLS_PER_VERDICT:
                child._judge()
            rate = child.visits / calls
            # A child that would rather go the other way can, for the price of a cut.
            self.advantage += rate * min(max(child.advantage, -CUT), CUT)
            self.saving += rate * (child.saving - min(max(child.advantage, 0.0), CUT))
            self.eager_seconds += rate * child.eager_seconds
            self.look_seconds += min(rate, 1.0) * child.look_seconds
        self.saving += max(self.advantage, 0.0)
        self.is_idle = self.saving <= self.entry_seconds

        if self.is_idle or self.advantage <= 0:
            seconds = max(self.eager_seconds, EAGER_OP)
            self.wait = min(max(ceil(self.look_seconds / LOOK_SHARE / seconds), MIN_WAIT), MAX_WAIT)
            self._glance_period = min(ceil(HOOKS / GLANCE_SHARE / seconds), MAX_GLANCE_PERIOD)
            self._calls_until_verdict = 1
            self._fade(0.0)
        else:
            self._calls_until_verdict = CALLS_PER_VERDICT
            self._fade(0.5)  # A large gain in one call makes up for small losses in the next ones.

    def _fade(self, weight: float) -> None:
        self.calls *= weight
        self.ops *= weight
        self.balance *= weight
        self.traffic_seconds *= weight
        for child in list(self.children.values()):
            child.visits *= weight

    def _wake(self) -> None:
        """The children's waits did not run down while it was idle, so they are tried with it."""
        self.is_idle, self.wait = False, 0
        for child in list(self.children.values()):
            child._wake()


def credit(calls: list[Call], saved_seconds: float) -> None:
    """Shares out what a flush saved among the parts that its calls came from, by the calls' traffic."""
    share = (saved_seconds - FLUSH) / max(sum([call.signature.traffic_seconds for call in calls]), 1e-12)
    for call in calls:
        if part := call.part:
            traffic_seconds = call.signature.traffic_seconds
            part.pending_seconds -= traffic_seconds
            part.traffic_seconds += traffic_seconds
            part.balance += traffic_seconds * share - CAPTURED_CALL - len(call.buffers) * CAPTURED_BUFFER
