"""The fused ops, each declared once for every backend. Importing a family's module declares its ops."""

from npufuse.ops import (  # noqa: F401
    activations,
    arithmetic,
    batch_norm,
    copies,
    gated,
    gather,
    group_norm,
    indices,
    logic,
    loss,
    matmul,
    moments,
    named,
    nll_loss,
    norm,
    rearrange,
    reduce,
    resample,
    scatter,
)
