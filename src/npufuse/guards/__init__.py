"""Wraps, while a block is open, the calls that reach tensors' memory without a dispatch."""

from npufuse.guards.table import install, uninstall

__all__ = ["install", "uninstall"]
