"""Makes torch_npu's ops compute. The real op checks the call and lays out its results, and the host fills them.

The host follows the vendor's conventions, which are written out here apart from npufuse's own table of them.
"""

import ctypes
import warnings
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import npufuse.ops  # noqa: F401
from npufuse.lowering import foreach, registry
from npufuse.torch_private import has_kernel, name_of, parameters_of, plain_kernels, storage_of

aten = torch.ops.aten

_NOT_FUSED = {"convolution", "convolution_backward", "matmul_backward", "index_add_", "scatter_add_", "index_copy_"}
_COPIES = {"clone", "_to_copy", "copy_", "_foreach_copy_"}


def fetch(tensor):
    """A copy on the host with the same strides."""
    if tensor.is_cpu:
        return tensor
    whole = tensor.as_strided((storage_of(tensor).nbytes() // tensor.itemsize,), (1,), 0)
    return whole.cpu().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    y, saved_mean, _ = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    if not training:
        return y, mean, variance
    return y, saved_mean, x.float().var([0, *range(2, x.dim())], correction=0)


def _batch_norm_backward(grad, x, weight, mean, variance, saved_mean, saved_variance, training, eps, wanted):
    saved = saved_mean, (saved_variance + eps).rsqrt()
    return aten.native_batch_norm_backward(grad, x, weight, mean, variance, *saved, training, eps, wanted)


def _matmul_backward(grad, a, b, wanted):
    return (grad @ b.mT).sum_to_size(a.shape), (a.mT @ grad).sum_to_size(b.shape)


_OWN_MEANING = {
    aten.native_batch_norm.default: _batch_norm,
    aten._native_batch_norm_legit.default: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.matmul_backward.default: _matmul_backward,
}


def _calls_that_take_approximate():
    calls = ctypes.CDLL("libascendcl.so").virtualCalls
    return calls(b"aclnnGeluV2GetWorkspaceSize") + calls(b"aclnnGeluBackwardV2GetWorkspaceSize")


def _computing(op):
    real, parameters = torch.library.get_kernel(op, "PrivateUse1"), parameters_of(op)

    def as_tensor(parameter, arg, first):
        """A kernel is handed a number for a tensor that wraps one, and will not take that number back."""
        is_wrapped = parameter.type == "Tensor" and isinstance(arg, int | float)
        return torch.tensor(arg, dtype=torch.result_type(first, arg)) if is_wrapped else arg

    def written(args, kwargs):
        given = dict(zip([each.name for each in parameters], args, strict=False)) | kwargs
        names = [each.name for each in parameters if each.is_written or each.name.startswith("running_")]
        return [given[name] for name in names if name in given and "backward" not in name_of(op)]

    def kernel(keys, *args, **kwargs):
        with plain_kernels():
            host_args, host_kwargs = tree_map_only(torch.Tensor, fetch, (args, kwargs))
            first, before = next(filter(torch.is_tensor, args), None), _calls_that_take_approximate()
            wrapped = [as_tensor(*pair, first) for pair in zip(parameters, args, strict=False)]
            results = real.call_boxed(keys, *wrapped, **kwargs)
            if "device" in host_kwargs:
                host_kwargs["device"] = "cpu"
            if name_of(op).startswith("gelu") and _calls_that_take_approximate() == before:
                host_kwargs["approximate"] = "tanh"
            values = _OWN_MEANING.get(op, op)(*host_args, **host_kwargs)
            targets = tree_leaves((results, written(args, kwargs)))
            for target, value in zip(targets, tree_leaves((values, written(host_args, host_kwargs))), strict=True):
                if target is not None and value is not None and target.numel():
                    target.copy_(value.to(target.dtype).reshape(target.shape).contiguous())
            return results

    return kernel


def _casting_copy():
    real = torch.library.get_kernel(aten.copy_.default, "PrivateUse1")

    def kernel(keys, target, source, *rest):
        if torch.is_tensor(source) and source.dtype != target.dtype:
            with plain_kernels():
                source = fetch(source).to(target.dtype)
                if target.is_cpu:
                    return target.copy_(source)
        return real.call_boxed(keys, target, source, *rest)

    return kernel


@contextmanager
def computing():
    """Each op then waits for its stream, so this hides faults of order, and cannot be captured in a graph."""
    library = torch.library.Library("aten", "IMPL")
    names = (registry.names() | foreach.names() | _NOT_FUSED) - _COPIES
    ops = [op for name in sorted(names) for op in registry.overloads("aten", name) if has_kernel(op, "PrivateUse1")]
    kernels = {op: _computing(op) for op in ops} | {aten.copy_.default: _casting_copy()}
    with warnings.catch_warnings(action="ignore"):
        for op, kernel in kernels.items():
            library.impl(op, kernel, "PrivateUse1", with_keyset=True)
    try:
        yield
    finally:
        library._destroy()
