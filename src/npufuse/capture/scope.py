"""Opens and closes blocks. The outermost one of a thread turns the mode on, and that of the process the guards."""

import dataclasses
import os
import threading

from npufuse.capture import foreign, guards
from npufuse.capture.block import Block, open_blocks
from npufuse.capture.mode import FusionMode
from npufuse.capture.options import Options
from npufuse.capture.queue import queue
from npufuse.refusal import Flush

_lock = threading.Lock()
_threads: set[int] = set()  # Those that have an open block.


def enter(options: Options) -> Block:
    blocks = open_blocks.stack
    if blocks:
        queue.flush_all(Flush.BLOCK)
        block = Block(options, blocks[-1].mode)
    else:
        block = Block(options, FusionMode())
        with _lock:
            if not _threads:
                guards.install()
            _threads.add(threading.get_ident())
        block.mode.__enter__()
    block.mode.block = block
    blocks.append(block)
    return block


def leave(block: Block) -> None:
    """Blocks of interleaved tasks may end in any order."""
    blocks = open_blocks.stack
    try:
        queue.flush_all(Flush.BLOCK)
    finally:
        position = blocks.index(block)
        del blocks[position]
        if position:
            blocks[position - 1].report.add(block.report)
        if blocks:
            block.mode.block = blocks[-1]
        else:
            block.mode.__exit__(None, None, None)
            with _lock:
                _threads.discard(threading.get_ident())
                if not _threads:
                    guards.uninstall()
                    foreign.escaped.clear()


def _pass_through_in_child() -> None:
    """A forked worker inherits its parent's open blocks, but never reaches their ends."""
    global _lock
    _lock = threading.Lock()
    for block in open_blocks.stack:
        block.options = dataclasses.replace(block.options, only_ops=frozenset())


os.register_at_fork(after_in_child=_pass_through_in_child)
