"""The backward pass recomputes what is cheap, and gives the gradients that it would have given without."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from compiled.harness import compiled, outcome, random
from torch import nn
from torch.utils.checkpoint import checkpoint

import npufuse

ROWS, WIDTH = 512, 64
ACTIVATION = ROWS * WIDTH * 4


def saved_bytes(function, *inputs):
    """Of the memory, other than the inputs', that autograd holds after a call."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = function(*inputs)  # noqa: F841  # It keeps the addresses apart.
    given = {x.untyped_storage().data_ptr() for x in inputs}
    return sum(nbytes for address, nbytes in storages.items() if address not in given)


def layer(x, scale, gate, up, down):
    x = x @ down
    normed = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * scale
    hidden = F.dropout(F.silu(normed @ gate) * (normed @ up), 0.1)
    return x + hidden @ down


def layer_inputs(dtype=torch.float32):
    return random((ROWS, WIDTH), (WIDTH,), *[(WIDTH, WIDTH)] * 3, dtype=dtype, grad=True)


def test_only_products_and_a_small_mask_are_kept():
    inputs = layer_inputs()()
    eager, ours = saved_bytes(layer, *inputs), saved_bytes(compiled(layer), *inputs)
    assert eager >= 8 * ACTIVATION and 3.25 * ACTIVATION <= ours <= 3.3 * ACTIVATION
    assert npufuse.compiled_report().bytes_not_kept == eager - ours


def norms(x, scale, first, second, third):
    x = F.gelu(F.layer_norm(x @ first, (WIDTH,), scale, scale)) @ second
    x = F.silu(F.batch_norm(x, None, None, scale, scale, training=True)) @ third
    return (x * 0.01).log_softmax(-1) @ first


@pytest.mark.parametrize(("function", "dtype"), [(layer, torch.bfloat16), (norms, torch.float32)])
def test_gradients_have_the_same_bits_and_take_no_more_products(function, dtype):
    results, reports = [], []
    for recompute in (True, False):
        run = compiled(function, recompute=recompute)
        results.append([outcome(run, layer_inputs(dtype), seed) for seed in range(2)])
        reports.append(npufuse.compiled_report(reset=True))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert reports[0].gemms == reports[1].gemms and reports[0].bytes_not_kept > 4 * reports[1].bytes_not_kept


def test_a_recomputed_batch_norm_updates_its_statistics_once():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 1))
    twin, x = copy.deepcopy(model), torch.randn(4, 8, 32, 32)
    run = compiled(twin)
    for _ in range(2):
        run(x).square().mean().backward(), model(x).square().mean().backward()
    torch.testing.assert_close(*([m.state_dict(), [p.grad for p in m.parameters()]] for m in (twin, model)))
    assert npufuse.compiled_report().bytes_not_kept > 1.9 * x.nbytes


@pytest.mark.parametrize("returns_logits", [False, True])
def test_a_loss_over_a_vocabulary_holds_two_tensors_of_its_size(returns_logits):
    def function(hidden, weight, labels):
        logits = hidden @ weight
        return F.cross_entropy(logits / 2, labels), logits if returns_logits else None

    run, inputs = compiled(function), (*random((64, 8), (8, 8192), grad=True)(), torch.randint(8192, (64,)))
    run(*inputs)[0].backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        loss, _logits = run(*inputs)
        gradients = torch.autograd.grad(loss, inputs[:2])
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    assert 1 <= changes.cumsum(0).max() / (64 * 8192 * 4) <= 2.3
    torch.testing.assert_close(gradients, torch.autograd.grad(function(*inputs)[0], inputs[:2]))


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("changed", range(4), ids=["input", "bias", "scale", "output"])
def test_a_source_that_changes_between_the_passes_acts_as_in_eager(changed, through_data):
    def function(x, bias, scale, weight):
        product = (x + bias) @ weight
        return product, (F.gelu(product + bias) * scale) @ weight

    def gradients(run):
        torch.manual_seed(0)
        inputs = random((ROWS, WIDTH), (WIDTH,), (WIDTH,), (WIDTH, WIDTH), grad=True)()
        product, result = run(*inputs)
        source = [*inputs[:3], product][changed]
        (source.data if through_data else source.detach()).mul_(3)
        try:
            return torch.autograd.grad(result.mean(), inputs)
        except RuntimeError as error:
            return "modified by an inplace operation" in str(error)

    torch.testing.assert_close(gradients(compiled(function)), gradients(function))
    assert npufuse.compiled_report().bytes_not_kept > 0


def test_a_retained_graph_serves_again_and_a_dropped_one_is_freed():
    run, inputs, held = compiled(layer), layer_inputs()(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(weakref.ref(x)) or x, lambda x: x):
        loss = run(*inputs).sum()
    first, second = (torch.autograd.grad(loss, inputs, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    del loss
    assert {id(each()) for each in held} <= {id(x) for x in (None, *inputs)} and len(held) > len(inputs)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_checkpoint_recomputes_products_too(is_inside):
    def function(x, *weights, layer=layer):
        for _ in range(2):
            x = checkpoint(layer, x * 0.01, *weights, use_reentrant=False)
        return x

    def around(*inputs, layer=compiled(layer)):  # noqa: B008
        return function(*inputs, layer=layer)

    run = compiled(function) if is_inside else around
    actual, expected = (outcome(each, layer_inputs(), 0) for each in (run, function))
    for ours, eagers in zip(actual[2], expected[2], strict=True):
        assert (ours - eagers).norm() <= 1e-5 * eagers.norm()
    assert torch.equal(actual[3], expected[3]) and npufuse.compiled_report().launches
    assert saved_bytes(run, *layer_inputs()()) <= 2.6 * ACTIVATION
