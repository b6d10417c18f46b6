"""A kernel whose last axis is short is vectorised across another."""

import pytest
import torch

import npufuse
from npufuse.backends.cpu.program import CpuProgram
from npufuse.runtime.flush import plans

PROGRAMS = {
    "broadcast": lambda x: x * x[:1, :1] + 1,
    "short rows": lambda x: x - (x * x).sum(-1, keepdim=True),
    "few columns": lambda x: (x * 2).sum(1),
    "all pairs": lambda x: (x[0, None] - x[0, :, None]).square().amax(-1),
}


@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_short_last_axis_is_not_the_one_in_the_lanes(name, width, monkeypatch):
    bind, lengths = CpuProgram.bind, []
    monkeypatch.setattr(CpuProgram, "bind", lambda self, at: lengths.append(at.sizes[-1]) or bind(self, at))
    plans.clear()
    x = torch.randint(-9, 9, (5, 77, width)).float()
    with npufuse.fusion(min_numel=0):
        actual = PROGRAMS[name](x)
    assert lengths and min(lengths) >= 77
    assert torch.equal(actual, PROGRAMS[name](x))
