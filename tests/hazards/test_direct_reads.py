"""Calls that reach memory without a dispatch."""

import copy
import ctypes
import io
import pickle
import tempfile

import numpy as np
import pytest
import torch
from hazards.harness import SIZE, as_eager, assert_agree, block, pending, raised, sample
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes

import npufuse


def at(pointer):
    return list((ctypes.c_float * 4).from_address(pointer))


def saved(tensor, **options):
    file = io.BytesIO()
    torch.save({"whole": tensor, "tail": tensor[5:]}, file, **options)
    back = torch.load(io.BytesIO(file.getvalue()))
    back["tail"].neg_()
    return back


def through_safetensors(tensor):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save({"tensor": tensor}))


def unseen(switch, tensor):
    with switch():
        return tensor - 1


READS = {
    "tolist": lambda t: t[3:9].tolist(),
    "unbound tolist": lambda t: list(map(torch.Tensor.tolist, t.view(2, -1))),
    "numpy": lambda t: t.numpy().tolist(),
    "forced numpy": lambda t: t.requires_grad_().numpy(force=True).tolist(),
    "asarray": lambda t: np.asarray(t).tolist(),
    "array of elements": lambda t: np.array([t[0], t[1]]).tolist(),
    "ufunc": lambda t: np.abs(t),
    "repr": repr,
    "format": lambda t: f"{t[0]:.1f} {t[:2]}",
    "item": lambda t: t[1].item(),
    "membership": lambda t: 1.0 in t,
    "floats": lambda t: torch.tensor([t[0], t[1]]),
    "legacy constructor": lambda t: torch.Tensor([t[0], t[1]]),
    "new_tensor": lambda t: t.new_tensor([[t[0]], [t[1]]]),
    "integers": lambda t: torch.as_tensor(list(t.int()[:3])),
    "int": lambda t: [int(t[0]), float(t[1]), complex(t[2]), bool(t[3])],
    "flags": lambda t: torch.tensor(list((t > 0)[:9])),
    "complex": lambda t: torch.tensor([t[0], t[1]], dtype=torch.complex64),
    "sizes": lambda t: torch.zeros(tuple(t.abs().int()[:2])).shape,
    "list of indices": lambda t: torch.arange(40)[[t.abs().int()[0], 3], ...],
    "apply_": lambda t: t.apply_(abs),
    "map_": lambda t: sample().map_(t, max),
    "map2_": lambda t: sample().map2_(t, pending(), max),
    "data_ptr": lambda t: at(t.data_ptr()),
    "const_data_ptr": lambda t: at(getattr(t, "const_data_ptr", t.data_ptr)()),
    "storage bytes": lambda t: bytes(t.untyped_storage()[:16].tolist()),
    "typed storage": lambda t: t.storage()[3],
    "dlpack": lambda t: np.from_dlpack(t).tolist(),
    "dlpack copy": lambda t: np.from_dlpack(t, copy=True).tolist(),
    "to_dlpack": lambda t: torch.from_dlpack(torch.to_dlpack(t)).tolist(),
    "utils to_dlpack": lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t)).tolist(),
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "deepcopy": lambda t: copy.deepcopy(t).tolist(),
    "save": saved,
    "legacy save": lambda t: saved(t, _use_new_zipfile_serialization=False),
    "safetensors": through_safetensors,
    "share_memory_": lambda t: t.share_memory_().tolist(),
    "no_dispatch": lambda t: unseen(no_dispatch, t),
    "modes disabled": lambda t: unseen(_disable_current_modes, t),
    "under grad": lambda t: torch.func.grad(lambda x: x.sum() * len(str(x * 2).split("-")))(t),
    "under functionalize": lambda t: torch.func.functionalize(lambda x: x + (x * 2)[3].item())(t),
}


@pytest.mark.filterwarnings("ignore:TypedStorage", "ignore:__array_wrap__")
@pytest.mark.parametrize("read", READS.values(), ids=READS)
@as_eager
def test_read_of_a_pending_result(read):
    return read(pending())


def written_to_file(storage):
    with tempfile.TemporaryFile() as file:
        storage._write_file(file, True, False, 1)
        file.seek(0)
        return file.read()


def read_from_file(storage):
    with tempfile.TemporaryFile() as file:
        sample().untyped_storage()._write_file(file, True, True, 1)
        file.seek(0)
        storage._set_from_file(file, 0, True, 1)


HANDLE_USES = {
    "index": lambda s: s[3],
    "slice": lambda s: s[:8].tolist(),
    "assign": lambda s: s.__setitem__(3, 0),
    "fill_": lambda s: s.fill_(0).size(),
    "copy_": lambda s: s.copy_(pending().untyped_storage()).size(),
    "clone": lambda s: (twin := s.clone(), at(twin.data_ptr()))[1],
    "cast": lambda s: s.float()[3],
    "data_ptr": lambda s: at(s.data_ptr()),
    "grow": lambda s: s.resize_(SIZE * 64).size(),
    "byteswap": lambda s: s.byteswap(torch.float32),
    "share_memory_": lambda s: s.share_memory_()[3],
    "write": written_to_file,
    "read": read_from_file,
    "set_": lambda s: torch.empty(0).set_(s) - 1,
}


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("use", HANDLE_USES.values(), ids=HANDLE_USES)
def test_storage_handle_from_before_the_block(use):
    def program(x, handle):
        earlier = x.neg() * 2 + 1
        x.mul_(2).add_(1)
        return use(handle), earlier, x

    torch.manual_seed(0)
    expected = program(x := sample(), x.untyped_storage())
    torch.manual_seed(0)
    handle = (x := sample()).untyped_storage()
    with block() as report:
        actual = program(x, handle)
    assert_agree(actual, expected)
    assert report.launches


@as_eager
def test_input_freed_and_regrown_as_sharding_does():
    weight = sample()
    handle = weight.untyped_storage()
    result = weight * 2 + 1
    handle.resize_(0)
    litter = [torch.ones(SIZE).cumsum(0) for _ in range(4)]
    handle.resize_(SIZE * 4)
    return result, weight.fill_(2), litter


@as_eager
def test_reads_inside_autograd_callbacks():
    seen = []

    class Peek(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            seen.append(x.tolist())
            return torch.from_numpy(x.detach().numpy() + 1)

        @staticmethod
        def backward(_, gradient):
            return torch.from_numpy(gradient.numpy() * 3)

    weight = sample().requires_grad_()
    weight.register_hook(lambda gradient: seen.append(gradient.tolist()))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.tolist(), torch.tensor):
        hidden = Peek.apply(weight * 2 + 1)
        (hidden * hidden).sum().backward()
    return seen, weight.grad


@as_eager
def test_callback_of_apply_reads_another_result():
    other = pending()
    return sample().apply_(lambda number: number + (other * 2)[0].item())


@as_eager
def test_cut_points_and_lengths_that_torch_reads_directly():
    cuts = (torch.arange(5000) * 2 + 1)[:3]
    lengths = torch.arange(3).flip(0) * 2 + 1
    packed = torch.nn.utils.rnn.pack_padded_sequence(pending(5, 3, 2), lengths)
    return torch.tensor_split(sample(), cuts), torch.nn.utils.rnn.pad_packed_sequence(packed)


@as_eager
def test_random_state_restored_from_a_copy():
    state = torch.get_rng_state()
    first = torch.rand(3)
    torch.set_rng_state(state.clone())
    second = torch.rand(3)
    torch.random.set_rng_state(new_state=state.clone())
    return first, second, torch.rand(3), pending()


@as_eager
def test_guarded_methods_raise_their_own_errors():
    x = pending()
    actions = [x.requires_grad_().numpy, x.item, x.__bool__, x.detach().to_sparse().data_ptr, torch.Tensor.tolist]
    return [raised(action) for action in actions]


def test_only_what_is_read_gets_computed():
    with block() as report:
        wanted, other = pending(), pending(7)
        wanted.tolist()
        assert report.ops_fused == 2
    assert report.ops_fused == 4
    assert not other.isnan().any()


def test_flush_serves_a_pointer_taken_before_the_block():
    x = torch.zeros(SIZE)
    pointer = x.data_ptr()
    with block():
        x.mul_(2).add_(1)
        assert at(pointer) == [0] * 4
        npufuse.flush()
        assert at(pointer) == [1] * 4
