import copy
import io
import pickle

import pytest
import torch
from torch import nn

import npufuse


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x, scale=2):
        return self.norm(self.linear(x)).tanh() * scale

    def twice(self, x):
        return self(self(x))


def fuse(module):
    return npufuse.fusion(module, min_numel=0)


def test_it_is_the_same_module_and_the_original_stays_eager():
    net, x = Net(), torch.randn(3, 4)
    fused = fuse(net)
    assert isinstance(fused, Net) and repr(fused) == repr(net)
    assert list(nn.Sequential(fused).state_dict()) == list(nn.Sequential(net).state_dict())
    assert dict(fused.named_parameters()) == dict(net.named_parameters())
    assert fused.eval() is fused and not net.training
    expected = net(x, scale=3)
    assert fused.report.launches == 0 and not hasattr(net, "report")
    torch.testing.assert_close(fused(x, scale=3), expected)
    launches = fused.report.launches
    fused.twice(x)
    assert fused.report.launches == 3 * launches > 0


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_its_own_weights_and_report(duplicate):
    fused, x = fuse(Net().eval()), torch.randn(3, 4)
    fused.bound = fused.twice
    twin = duplicate(fused)
    nn.init.zeros_(twin.norm.weight)
    assert not twin(x).any() and not twin.bound(x).any()
    assert twin.report.launches and not fused.report.launches and fused(x).any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_module_made_from_its_class_is_copied_as_itself(duplicate):
    fused, x = fuse(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))), torch.randn(3, 4)
    for other in (fused[:2], type(fused)(nn.Linear(4, 4))):
        torch.testing.assert_close(duplicate(other)(x), other(x))


def test_hooks_run_once_and_its_own_report_is_not_hidden():
    net, calls = Net(), []
    net.report = "mine"
    fused = fuse(net)
    fused.register_forward_hook(lambda *_: calls.append(torch._C._len_torch_dispatch_stack()))
    fused(torch.randn(3, 4))
    assert calls == [1] and fused.report == "mine"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LazyLinear(4),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: torch.fx.symbolic_trace(Net()),
        lambda: torch.jit.trace(Net().eval(), torch.ones(3, 4)),
        lambda: fuse(Net()),
    ],
    ids=["lazy", "parametrized", "fx", "traced", "fused"],
)
def test_kinds_of_module(make):
    module, x = make(), torch.randn(3, 4)
    fused = fuse(module)
    for each in (fused, copy.deepcopy(fused)):
        for _ in range(2):
            before = each.report.seconds
            result = each(x)
            assert each.report.seconds > before
    torch.testing.assert_close(fused(x), module(x))
    assert result.shape == (3, 4)
