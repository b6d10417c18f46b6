"""The route of an op that points one argument's storage into the memory of another."""

from typing import Any

from npufuse.frontend.mode import aliases
from npufuse.frontend.mode.block import Block
from npufuse.frontend.mode.eager import Eager, Kwargs


class Lending(Eager):
    def run(self, block: Block, args: tuple, kwargs: Kwargs) -> Any:
        result = super().run(block, args, kwargs)  # Like any op outside aten, it comes after all pending calls.
        aliases.note_lenders((*args, *kwargs.values()))
        return result
