"""The parts of `guards/table.py` that name private things of torch. tests/test_torch_private.py checks each."""

STORAGE_ACCESSES = "_write_file _set_from_file _byteswap _swap_data_ptr_ _resize_with_addr_ _set_cdata"
OPAQUE_CALLS = [
    ("torch:UntypedStorage", "_share_fd_cpu_ _share_filename_cpu_"),
    ("torch._C:", "_create_function_from_trace _create_function_from_trace_with_dict _create_graph_by_tracing"),
    ("torch._C:ScriptMethod", "__call__"),
    ("torch._C:ScriptModule", "save save_to_buffer _save_for_mobile _save_to_buffer_for_mobile"),
    ("torch._C:ScriptModule", "_create_method_from_trace _create_method_from_trace_with_dict"),
    ("torch._C._distributed_c10d:Reducer", "_rebuild_buckets"),
    ("torch.distributed:", "_verify_params_across_processes"),
    ("torch._inductor.output_code:CompiledFxGraph", "__call__"),
    ("torch.export.pt2_archive._package:AOTICompiledModel", "__call__"),
]
FLUSHING_CALLS = [
    ("torch.serialization:", "_check_save_filelike"),  # A pending op may read a mapping of the file to be truncated.
    ("torch._C:_DisableTorchDispatch", "__enter__"),
    ("torch.utils._python_dispatch:", "_pop_torch_dispatch_stack"),
    ("torch.distributed.rpc.api:", "_invoke_rpc_builtin _invoke_rpc_python_udf _invoke_rpc_torchscript"),
    ("torch.distributed.rpc.api:", "_invoke_remote_builtin _invoke_remote_python_udf _invoke_remote_torchscript"),
]
OP_CALLS = [("torch._ops:OpOverload", "__call__"), ("torch._ops:OpOverloadPacket", "__call__")]
SCRIPT_LOOKUP = "torch.jit._builtins:", "_find_builtin"
FUNCTIONS_FOR_NN = "torch._VF:"
# The dispatch key above autograd that a call has only under a mode, or with a subclass that handles its own ops.
KEY_OF_MODES = "PythonTLSSnapshot"
# Composite kernels that reach memory with no dispatch. docs/internals.md says how they were found.
INTEGER_READERS = (
    "lstm.data gru.data rnn_relu.data rnn_tanh.data _pad_packed_sequence.default _reshape_from_tensor.default"
    " tensor_split.tensor_indices_or_sections"
)
DIRECT_OPS = (
    "_sobol_engine_draw _sobol_engine_ff_ _sobol_engine_initialize_state_ _sobol_engine_scramble_ ctc_loss"
    " sparse_coo_tensor _validate_sparse_coo_tensor_args choose_qparams_optimized _rowwise_prune"
    " _saturate_weight_to_fp16 fbgemm_linear_quantize_weight fbgemm_pack_quantized_matrix fbgemm_pack_gemm_matrix_fp16"
    " fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation fbgemm_linear_fp16_weight"
    " fbgemm_linear_fp16_weight_fp32_activation"
)
# Those that take another branch under any mode: a slower one, or one with other strides or fewer checks. The kernel
# inside `pinverse` could not tell that autocast is off for it.
BRANCHING_OPS = "max_pool1d quantile nanquantile nuclear_norm pinverse"
BRANCHING_LINALG = "eigvals eigvalsh svdvals matrix_rank cond"
NUMERIC_SETTINGS = [
    ("torch._C:", "_set_float32_matmul_precision _set_fp32_precision_setter _set_mkldnn_enabled"),
    ("torch._C:", "_set_onednn_allow_tf32 _set_cpu_allow_fp16_reduced_precision_reduction"),
]
