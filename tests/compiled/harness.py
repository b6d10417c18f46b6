"""Compares a compiled function with eager: on the call that records, and on those that replay."""

import torch
from torch.utils._pytree import tree_leaves

import npufuse


def compiled(function, dynamic=None, fullgraph=True, **options):
    return torch.compile(function, backend="npufuse", dynamic=dynamic, fullgraph=fullgraph, options=options)


def outcome(function, make_inputs, seed):
    """All that a caller can see: the results, the inputs afterwards, the gradients and the generator's state."""
    torch.manual_seed(seed)
    inputs = make_inputs()
    results = function(*inputs)
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    outputs = [leaf for leaf in tree_leaves(results) if getattr(leaf, "requires_grad", False)]
    sources = [tensor for tensor in tensors if tensor.requires_grad]
    upstream = [torch.randn(output.shape).to(output.dtype) for output in outputs]
    gradients = torch.autograd.grad(outputs, sources, upstream, allow_unused=True) if outputs and sources else ()
    return results, tensors, gradients, torch.get_rng_state()


def assert_as_eager(function, make_inputs, exact=False, fuses=True, is_traced=True, **options):
    """Returns the report of the last call. Each call has new values, and is compared only when all have run."""
    run, actual = compiled(function, **options), []
    for seed in range(3):
        npufuse.compiled_report(reset=True)
        actual.append(outcome(run, make_inputs, seed))
    report = npufuse.compiled_report()
    expected = [outcome(function, make_inputs, seed) for seed in range(3)]
    torch.testing.assert_close(actual, expected, **({"rtol": 0, "atol": 0} if exact else {}))
    assert [layouts(each[:2]) for each in actual] == [layouts(each[:2]) for each in expected]
    assert is_traced == (("a compiled graph", npufuse.Refusal.UNTRACEABLE) not in report.fallbacks)
    assert report.launches or not (fuses and is_traced)
    return report


def layouts(values):
    """Each tensor's strides, whether it wants a gradient, and the first tensor that it is or shares memory with."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.numel()]
    objects, memories = [id(x) for x in tensors], [x.untyped_storage().data_ptr() for x in tensors]
    strides = [[stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] for x in tensors]
    return strides, [x.requires_grad for x in tensors], [*map(objects.index, objects)], [*map(memories.index, memories)]


def random(*shapes, dtype=torch.float32, grad=False):
    return lambda: [torch.randn(shape).to(dtype).requires_grad_(grad) for shape in shapes]


def ops_left(report):
    return {op.removeprefix("aten.").partition(".")[0] for op, _ in report.fallbacks}
