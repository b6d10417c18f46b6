"""Runs pending calls: plans them, builds their kernels and launches those, or else replays them in PyTorch."""
