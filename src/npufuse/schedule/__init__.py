"""Turns a sequence of stages into as few kernels as a backend allows. Nothing here imports torch."""
