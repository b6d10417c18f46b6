"""Opens and closes blocks, with as much of the mode, the guards and the hooks as each one needs."""

from collections.abc import Hashable
from functools import cache
from time import perf_counter
from timeit import repeat

from npufuse import forks, guards
from npufuse import torch_private as private
from npufuse.api.boundaries import hooks
from npufuse.backends.devices import is_capturing_graph
from npufuse.frontend.mode import parts
from npufuse.frontend.mode.block import Block
from npufuse.frontend.mode.interrupts import HeldInterrupt
from npufuse.frontend.mode.mode import this_thread
from npufuse.frontend.mode.parts import Part
from npufuse.frontend.mode.queue import queue
from npufuse.lowering.options import Options
from npufuse.refusal import Aside, Flush
from npufuse.torch_private.checkpoints import is_in_checkpoint

with_statements = Part("the program")  # Its children are the `with` blocks, by where they stand.


def must_stay_on() -> bool:
    """Whether the code at hand will be run again, as a captured graph or by a checkpoint, and must do the same then."""
    return is_capturing_graph() or is_in_checkpoint()


def enter(options: Options, home: Part, key: Hashable) -> Block:
    """Opens a block. What has been learnt of it is kept in `home`, under `key`."""
    if options.fuses_all or must_stay_on():
        return enter_unjudged(options)
    root = home.children.get(key) or home.child(key, "the whole block", parts.GUARDS)
    block = Block(options, this_thread.mode, root, root.begin())
    if not root.is_idle:
        return _open(block, needs_guards=True, needs_hooks=root.expects_children)
    block.part = root if root.is_glanced_at else None
    return _open(block, needs_guards=False, needs_hooks=block.part is not None)


def enter_unjudged(options: Options) -> Block:
    """Opens a block in which the mode stays on."""
    return _open(Block(options, this_thread.mode, None, True), needs_guards=True, needs_hooks=False)


def enter_eager(options: Options) -> Block:
    """Opens a block in which the mode is off."""
    return _open(Block(options, this_thread.mode, None, False), needs_guards=False, needs_hooks=False)


def _open(block: Block, needs_guards: bool, needs_hooks: bool) -> Block:
    mode = block.mode
    if not (needs_guards or needs_hooks or mode.blocks):  # There is nothing to change, so nothing to leave half done.
        mode.blocks.append(block)
        return block
    try:
        if mode.blocks:
            queue.flush_all(Flush.BLOCK)
        with HeldInterrupt():
            mode.blocks.append(block)
            if needs_guards:
                guards.install()
                block.has_guards = True
            if needs_hooks:
                hooks.install()
                block.has_hooks = True
            mode.follow_blocks()
    except BaseException:
        leave(block)
        raise
    return block


def leave(block: Block) -> None:
    """Blocks of interleaved tasks may end in any order, and that of a generator on another thread."""
    blocks = block.mode.blocks
    if block not in blocks:  # It never opened, or a fork has closed it.
        return
    if not (block.has_guards or block.has_hooks or len(blocks) > 1):
        blocks.clear()
        block.mode.follow_blocks()
        _finish_report(block)
        return
    try:
        queue.flush_all(Flush.BLOCK)
    finally:
        with HeldInterrupt():
            position = blocks.index(block)
            del blocks[position]
            block.mode.follow_blocks()
            if block.has_hooks:
                hooks.uninstall()
            if block.has_guards:
                guards.uninstall()
            block.enter_part(None)
            _finish_report(block)
            if position:
                blocks[position - 1].report.include(block.report)
                blocks[position - 1].inner_seconds += block.report.seconds


def _finish_report(block: Block) -> None:
    report, root = block.report, block.root
    report.seconds = perf_counter() - block.start
    if root and block.inner_seconds:
        root.holds_blocks = True
    if block.has_guards:
        seconds = parts.GUARDS + block.ops * parts.SEEN_OP + block.captured * parts.CAPTURED_CALL
        report.capture_seconds += seconds * _slowness()
        if root and not block.is_on:
            block.report_aside("the block, outside its parts", Aside.SMALL_OPS, 0.0, 0.0)
    elif root:
        block.report_aside(root.name, Aside.SMALL_OPS, report.seconds, block.inner_seconds)
    else:
        block.report_aside("npufuse.eager()", Aside.REQUESTED, report.seconds, block.inner_seconds)


@cache
def _slowness() -> float:
    """How much slower Python is here than where the constants of `parts` hold. It scales the report, and no choice."""
    return min(repeat(lambda: [{number: (number,)} for number in range(200)], number=1, repeat=8)) / 2.4e-5


@forks.reset_in_child
def _close_in_child() -> None:
    """A forked worker inherits its parent's open blocks, but never reaches their ends."""
    this_thread.mode.blocks.clear()
    this_thread.mode.follow_blocks()


private.hide_from_dynamo(must_stay_on, enter, enter_unjudged, enter_eager, leave)
