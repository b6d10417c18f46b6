"""The fused ops, each declared once for every backend. Importing a family's module declares its ops."""

from npufuse.ops import activations, arithmetic, batch_norm, copies, logic, loss, matmul, named, norm, reduce

__all__ = ["activations", "arithmetic", "batch_norm", "copies", "logic", "loss", "matmul", "named", "norm", "reduce"]
