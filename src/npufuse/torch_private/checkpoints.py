"""The private names of `checkpoint(use_reentrant=False)`. tests/hazards/test_recomputation.py pins them."""

from typing import Any

import torch
from torch.utils import checkpoint

# The first is made from a frame, just before the forward pass. The second is made from a weak reference to that frame,
# just before the frame's `recompute_fn` is called.
ForwardHooks: Any = checkpoint._checkpoint_hook
RecomputationHooks: Any = checkpoint._recomputation_hook

_innermost_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def is_in_checkpoint() -> bool:
    """Whether this thread runs a checkpoint's forward pass or its recomputation."""
    hooks: Any = _innermost_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__
