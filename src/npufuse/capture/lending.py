"""The route of an op that points one argument's storage into the memory of another."""

from typing import Any

from npufuse.capture import aliases
from npufuse.capture.block import Block
from npufuse.capture.eager import Eager, Kwargs


class Lending(Eager):
    def run(self, block: Block, args: tuple, kwargs: Kwargs) -> Any:
        result = super().run(block, args, kwargs)  # Like any op outside aten, it comes after all pending calls.
        aliases.note_lenders((*args, *kwargs.values()))
        return result
