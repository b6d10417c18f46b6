"""Writes a kernel as Ascend C for the vector cores, and chooses its tiles."""
