"""Wraps, while a block is open, the calls that reach tensors' memory without a dispatch."""

from npufuse.guards.installation import add, install, uninstall

__all__ = ["add", "install", "uninstall"]
