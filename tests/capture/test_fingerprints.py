"""A call that has been seen is found by its fingerprint, which must tell apart whatever its lowering does."""

import pytest
import torch

import npufuse
from npufuse.frontend.mode import fusable
from npufuse.frontend.mode.guard import guard
from npufuse.lowering import signature


def fingerprint(*args, **kwargs):
    return guard.fingerprint([], args, kwargs)


def test_calls_that_differ_have_different_fingerprints():
    x = torch.ones(4, 4)
    tensors = [x, x.t(), x[:2], x[None], x.view(16), x.int(), x.to("meta"), torch._neg_view(x), x.to_sparse()]
    values = [1, 1.0, True, 0, 0.0, -0.0, False, None, "", "none", "mean", [], [1], [[1]], [1, 1], [None, x], [x, None]]
    values += [torch.float32, torch.float16, torch.strided, torch.preserve_format, torch.channels_last]
    values += [torch.device("cpu"), torch.device("cuda", 0), torch.device("cuda", 1)]
    prints = [fingerprint(each) for each in tensors + values]
    prints += [fingerprint([1], 1), fingerprint(1, 1), fingerprint(alpha=1), fingerprint(beta=1)]
    assert None not in prints and len(set(prints)) == len(prints)


def test_where_a_tensors_data_lie_does_not_count():
    x, tensors = torch.ones(9), []
    first, second = x[1:5], torch.nn.Parameter(torch.ones(4))
    assert guard.fingerprint(tensors, ([first, None],), {"out": second}) == fingerprint([second, None], out=first)
    assert list(map(id, tensors)) == [id(first), id(second)]


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "value",
    [2**64, 1j, "\ud800", object(), torch.ones([1] * 6), torch.ones(1).as_subclass(Subclass), [1] * 999],
    ids=type,
)
def test_what_has_no_fingerprint(value):
    assert fingerprint(value) is None


def test_a_known_call_is_not_described_again(monkeypatch):
    def program(x):
        with npufuse.fusion(min_numel=0) as report:
            result = x * 2.5 + x
        assert report.launches == 1
        return result

    program(torch.ones(8, dtype=torch.int32))
    torch.set_default_dtype(torch.float64)
    try:
        assert program(torch.ones(8, dtype=torch.int32)).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    monkeypatch.setattr(fusable, "describe", None)
    assert program(torch.full((8,), 2, dtype=torch.int32)).tolist() == [7.0] * 8


def test_ever_new_numbers_stay_bounded():
    x = torch.ones(8)
    with npufuse.fusion(min_numel=0):
        for number in range(signature.MAX_SIGNATURES + 9):
            last = x * (number + 0.5)
    assert last[0] == number + 0.5 and 0 < len(signature.known_calls) <= signature.MAX_SIGNATURES
