"""Opens and closes blocks. The outermost one of a thread turns the mode on, and that of the process the guards."""

import os

from npufuse import guards
from npufuse import torch_private as private
from npufuse.capture.block import Block
from npufuse.capture.interrupts import HeldInterrupt
from npufuse.capture.mode import this_thread
from npufuse.capture.queue import queue
from npufuse.lower.options import Options
from npufuse.refusal import Flush


def enter(options: Options) -> Block:
    mode = this_thread.mode
    block = Block(options, mode)
    try:
        with HeldInterrupt():
            if mode.blocks:
                queue.flush_all(Flush.BLOCK)
            else:
                guards.install()
                private.remove_mode(mode)  # It is still there if another thread ended this one's last block.
                private.push_mode(mode)
            mode.blocks.append(block)
            mode.block = block
    except BaseException:
        leave(block)
        raise
    return block


def leave(block: Block) -> None:
    """Blocks of interleaved tasks may end in any order, and that of a generator on another thread."""
    with HeldInterrupt():
        mode = block.mode
        blocks = mode.blocks
        if block not in blocks:  # It never opened, or a fork has closed it.
            return
        position = blocks.index(block)
        del blocks[position]
        mode.block = blocks[-1] if blocks else None
        try:
            queue.flush_all(Flush.BLOCK)
        finally:
            if position:
                blocks[position - 1].report.add(block.report)
            if not blocks:
                mode.has_dispatched = False
                private.remove_mode(mode)
                guards.uninstall()


def _close_in_child() -> None:
    """A forked worker inherits its parent's open blocks, but never reaches their ends."""
    mode = this_thread.mode
    mode.blocks.clear()
    mode.block = None
    private.remove_mode(mode)


os.register_at_fork(after_in_child=_close_in_child)
private.hide_from_dynamo(enter, leave)
