"""The private functions of torch that a block wraps. tests/test_torch_private.py checks that each exists."""

from typing import Any

import torch

_C: Any = torch._C

TRACERS = [
    (_C, "_create_function_from_trace _create_function_from_trace_with_dict _create_graph_by_tracing"),
    (_C.ScriptModule, "_create_method_from_trace _create_method_from_trace_with_dict"),
]
NUMERIC_SETTINGS = (
    _C,
    "_set_float32_matmul_precision _set_fp32_precision_setter _set_mkldnn_enabled _set_onednn_allow_tf32"
    " _set_cpu_allow_fp16_reduced_precision_reduction",
)
# The dispatch key above autograd that a call has only under a mode, or with a subclass that handles its own ops.
KEY_OF_MODES = "PythonTLSSnapshot"
