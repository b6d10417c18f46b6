"""Memory that others can see never stays pending, yet loaded weights and resumed optimizers fuse."""

import contextlib
import ctypes
import io

import numpy as np
import pytest
import torch
from hazards.harness import SIZE, as_eager, block, pending, sample
from torch import nn

from npufuse import Refusal
from npufuse.frontend.mode.foreign import MAX_SNAPSHOT_BYTES


def reloaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()))


def lent(wrap, size):
    array = np.ones(size, np.float32)
    return wrap(array), array


def shown(tensor):
    return tensor, tensor.detach().numpy()


def behind(pointer, tensor):
    return tensor, np.ctypeslib.as_array((ctypes.c_float * len(tensor)).from_address(pointer))


def shared(size):
    tensor = torch.ones(size).share_memory_()
    return behind(torch._C.TensorBase.data_ptr(tensor), tensor)  # As another process would see it, past the guards.


def sliced(size):
    whole = torch.ones(size)
    part = torch.empty(0).set_(whole.untyped_storage()[:])
    return whole, part.numpy()


ALWAYS_KNOWN = {
    "from_numpy": lambda size: lent(torch.from_numpy, size),
    "as_tensor": lambda size: lent(torch.as_tensor, size),
    "frombuffer": lambda size: lent(lambda array: torch.frombuffer(array, dtype=torch.float32), size),
    "from_dlpack": lambda size: lent(torch.from_dlpack, size),
    "parameter from_numpy": lambda size: lent(lambda array: nn.Parameter(torch.from_numpy(array)), size),
    "numpy": lambda size: shown(torch.ones(size)),
    "numpy of a parameter": lambda size: shown(nn.Parameter(torch.ones(size))),
    "numpy of a loaded tensor": lambda size: shown(reloaded(torch.ones(size))),
    "shared": shared,
}
KNOWN_IN_A_BLOCK = {
    "numpy of a loaded parameter": lambda size: shown(nn.Parameter(reloaded(torch.ones(size)))),
    "data_ptr": lambda size: behind((tensor := torch.ones(size)).data_ptr(), tensor),
    "storage's data_ptr": lambda size: behind((tensor := torch.ones(size)).untyped_storage().data_ptr(), tensor),
    "typed storage's data_ptr": lambda size: behind((tensor := torch.ones(size)).storage().data_ptr(), tensor),
    "dlpack": lambda size: (tensor := torch.ones(size), np.from_dlpack(tensor)),
    "storage's slice": sliced,
}
SIZES = pytest.mark.parametrize("size", [MAX_SNAPSHOT_BYTES // 4, MAX_SNAPSHOT_BYTES], ids=["copied", "large"])


@torch.no_grad()
def assert_both_sides_agree(tensor, array):
    for alias in (lambda: tensor, lambda: tensor.data, lambda: tensor[:]):
        array[:] = 3
        result = alias() * 2 + 1
        array[:] = 4
        alias().mul_(2).add_(1)
        assert array[0] == array[-1] == 9
        assert result[0] == result[-1] == 7


@SIZES
@pytest.mark.parametrize("make", ALWAYS_KNOWN.values(), ids=ALWAYS_KNOWN)
def test_memory_shared_before_the_block(make, size):
    tensor, array = make(size)
    with block() as report:
        assert_both_sides_agree(tensor, array)
    assert report.launches
    assert report.fallbacks["aten.mul_.Tensor", Refusal.SHARED_MEMORY] == 3


@SIZES
@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("make", (ALWAYS_KNOWN | KNOWN_IN_A_BLOCK).values(), ids=ALWAYS_KNOWN | KNOWN_IN_A_BLOCK)
def test_memory_shared_inside_the_block(make, size):
    with block() as report:
        assert_both_sides_agree(*make(size))
    assert report.launches


def test_array_of_a_loaded_weight_is_remembered_in_later_blocks():
    weight = nn.Parameter(reloaded(torch.ones(SIZE)))
    with block():
        assert launches_of_update(weight) == 1
        array = weight.detach().numpy()
        assert_both_sides_agree(weight, array)
    with block():
        assert_both_sides_agree(weight, array)


def test_array_made_between_blocks_ends_the_trust():
    weight = nn.Parameter(torch.ones(SIZE))
    weight.detach().numpy()
    assert launches_of_update(weight) == 1
    array = weight.detach().numpy()
    with block():
        assert_both_sides_agree(weight, array)


@as_eager
def test_array_made_while_its_memory_is_still_to_be_read():
    x = sample()
    result = x * 2 + 1
    x.numpy()[:] = 0
    return result


def launches_of_update(weight, alias=lambda weight: weight):
    expected = alias(weight).detach().clone().mul_(0.5).add_(1).div_(3)
    with torch.no_grad(), block() as report:
        alias(weight).mul_(0.5).add_(1).div_(3)
    torch.testing.assert_close(alias(weight), expected, rtol=0, atol=0)
    return 0 if report.ops_eager else report.launches


def load(path, how, state):
    if how == "safetensors":
        safetensors = pytest.importorskip("safetensors.torch")
        safetensors.save_file(state, path)
        return safetensors.load_file(path)
    torch.save(state, path)
    return torch.load(path, mmap=how == "mmap")


ALIASES = {"itself": lambda w: w, "data": lambda w: w.data, "detach": lambda w: w.detach(), "view": lambda w: w[2:]}


@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
@pytest.mark.parametrize("how", ["read", "mmap", "safetensors"])
@pytest.mark.parametrize("where", [contextlib.nullcontext, block], ids=["outside", "inside"])
def test_update_of_a_loaded_weight_is_one_launch(tmp_path, where, how, alias):
    model = nn.Linear(SIZE, 3)
    with where():
        model.load_state_dict(load(tmp_path / "weights", how, model.state_dict()), assign=True)
        assert not model.weight.untyped_storage().resizable()
        assert launches_of_update(model.weight, alias) == 1


@pytest.mark.parametrize("how", ["read", "mmap", "safetensors"])
def test_loaded_tensor_that_is_no_parameter_fuses(tmp_path, how):
    assert launches_of_update(load(tmp_path / "weights", how, {"x": sample()})["x"]) == 1


def test_weight_fuses_again_once_its_array_is_gone():
    weight = nn.Parameter(sample())
    with block():
        np.histogram(weight.detach().numpy())
        assert launches_of_update(weight, lambda w: w.data) == 1


def test_address_taken_in_one_block_is_respected_in_later_ones():
    x = torch.ones(SIZE)
    with block():
        _, array = behind(x.data_ptr(), x)
    with block():
        assert_both_sides_agree(x, array)


@pytest.mark.parametrize("look", ["tolist", "untyped_storage", "__repr__", "is_pinned"])
def test_look_that_keeps_no_address_does_not_stop_fusion(look):
    x = sample()
    with block():
        getattr(x, look)()
        assert launches_of_update(x) == 1


@pytest.mark.parametrize("how", ["read", "mmap", "safetensors"])
def test_array_of_a_loaded_weight_from_before_the_block(tmp_path, how):
    weight = nn.Parameter(load(tmp_path / "weights", how, {"x": sample()})["x"])
    assert launches_of_update(weight) == 1
    array = weight.detach().numpy()
    with block():
        assert_both_sides_agree(weight, array)


@pytest.mark.parametrize("is_updated", [False, True])
@pytest.mark.parametrize("least_size", [0, MAX_SNAPSHOT_BYTES])
@pytest.mark.parametrize("how", ["mmap", "safetensors"])
def test_mapped_file_is_rewritten_under_pending_ops(tmp_path, how, least_size, is_updated):
    path, size = tmp_path / "weights", max(SIZE, least_size)
    weight = nn.Parameter(load(path, how, {"x": torch.ones(size)})["x"], requires_grad=False)
    with block() as report:
        if is_updated:
            weight.mul_(2).sub_(1)
        result = weight * 2 * 3 + 1
        path.write_bytes(bytes(path.stat().st_size))
    assert report.launches and torch.equal(result, torch.full((size,), 7.0))


def fetched_twice(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file({"x": torch.ones(SIZE)}, tmp_path / "weights")
    with safetensors.safe_open(tmp_path / "weights", "pt") as file:
        return file.get_tensor("x"), file.get_tensor("x")


TWO_STORAGES = {
    "fetched twice": fetched_twice,
    "dlpack": lambda _: (x := torch.ones(SIZE), torch.from_dlpack(x)),
    "slice": lambda _: (x := torch.ones(SIZE), torch.empty(0).set_(x.untyped_storage()[:])),
}


@pytest.mark.parametrize("make", TWO_STORAGES.values(), ids=TWO_STORAGES)
def test_two_storages_on_one_memory(tmp_path, make):
    def program(first, second):
        seen = []
        for one, other in [(first, second), (second, first)] * 2:
            seen += [other * 2 + 1, one.mul_(2).add_(1)[0].clone(), other * 2 + 1]
            one.mul_(2).add_(1)
            seen.append(other.cumsum(0))
        return [each.flatten()[0].item() for each in seen]

    expected, pair = program(*make(tmp_path)), make(tmp_path)
    with block() as report:
        assert program(*pair) == expected
    assert report.launches


@pytest.mark.filterwarnings("ignore:torch.quantize")
@as_eager
def test_scales_of_a_quantized_tensor():
    quantized = torch.quantize_per_channel(
        sample(SIZE, 2), torch.ones(SIZE).double(), torch.zeros(SIZE).long(), 0, torch.qint8
    )
    quantized.q_per_channel_scales().mul_(2).add_(1)
    return quantized.dequantize()


@as_eager
def test_lazy_clone_keeps_its_value():
    x = pending()
    twin = torch._lazy_clone(x)
    x.mul_(2).add_(1)
    return x, twin


@pytest.mark.parametrize("move", [lambda base: setattr(base, "data", torch.empty(0)), torch.Tensor.set_])
def test_array_of_a_view_whose_base_has_moved(move):
    base = torch.ones(SIZE)
    view = base.view(-1)
    array = view.numpy()
    move(base)
    with block() as report:
        assert_both_sides_agree(view, array)
    assert report.launches
