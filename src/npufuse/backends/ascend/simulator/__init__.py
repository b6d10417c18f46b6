"""Runs Ascend C on the host, and rejects what a device would reject or silently get wrong."""
