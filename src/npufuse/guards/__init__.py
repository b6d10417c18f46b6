"""Wraps, while a block is open, the calls that reach tensors' memory without a dispatch."""

from npufuse.guards.installation import install, uninstall

__all__ = ["install", "uninstall"]
