from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import npufuse
from npufuse import Refusal
from npufuse.backends.devices import host
from npufuse.frontend.mode.block import open_blocks
from npufuse.lowering.options import parse


def reasons(report):
    return {(op.split(".")[1], reason) for op, reason in report.fallbacks}


def run(**options):
    x = torch.randn(8, 8)
    with npufuse.fusion(min_numel=0, **options) as report:
        result = ((x + 1).mul_(2).half().t() - 3).sum(0)
    torch.testing.assert_close(result, ((x + 1).mul_(2).half().t() - 3).sum(0))
    return report


@pytest.mark.parametrize("level", [1, "1", " o1 "])
def test_level_one_fuses_only_contiguous_pointwise_ops(level):
    report = run(level=level)
    assert reasons(report) == {("sub", Refusal.NOT_CONTIGUOUS), ("sum", Refusal.LEVEL)}
    assert (report.ops_fused, report.launches) == (3, 1)


@pytest.mark.parametrize(
    ("names", "disabled"),
    [
        (["add"], {"add"}),
        ("MUL", {"mul_"}),
        (" mul_, cast ", {"mul_", "_to_copy"}),
        (["aten.sum.dim_IntList", torch.ops.aten.sub], {"sum", "sub"}),
        (torch.ops.aten.add.Tensor, {"add"}),
        ([torch.add, torch.Tensor.mul_], {"add", "mul_"}),
    ],
)
def test_disable_ops(names, disabled):
    report = run(disable_ops=names)
    assert reasons(report) == {(name, Refusal.DISABLED) for name in disabled}
    assert report.ops_fused == 5 - len(disabled)


def test_only_ops():
    assert run(only_ops=["add", "mul"]).ops_fused == 2
    assert run(only_ops=[]).ops_fused == 0


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({"disable_ops": "mul"}, 0),
        ({"disable_ops": "_foreach_mul_"}, 0),
        ({"only_ops": "mul"}, 1),
        ({"only_ops": "_foreach_mul_"}, 1),
    ],
)
def test_names_reach_foreach_ops(options, fused):
    tensors = [torch.ones(4), torch.ones(5)]
    with npufuse.fusion(min_numel=0, **options) as report:
        torch._foreach_mul_(tensors, 3)
    assert (report.ops_fused, report.ops_eager) == (fused, 1 - fused)
    assert tensors[1].tolist() == [3] * 5


def test_synchronize_waits_after_each_launch(monkeypatch):
    waits = []
    monkeypatch.setattr(host("auto"), "synchronize", lambda: waits.append(None))
    assert run().launches and not waits
    assert run(synchronize=True).launches == len(waits) > 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "ascend_sim"}, ["Did you mean 'ascend-sim'", "auto, ascend-sim"]),
        ({"compile": "backgrund"}, ["Did you mean 'background'", "blocking"]),
        ({"level": 3}, ["level cannot be 3", "1, 2"]),
        ({"disable_ops": ["sigmod"]}, ["disable_ops", "Did you mean 'sigmoid'"]),
        ({"only_ops": "add,mull"}, ["only_ops", "Did you mean 'mul"]),
        ({"verify": "ture"}, ["Did you mean 'true'"]),
        ({"verify": None}, ["verify cannot be None. The choices"]),
        ({"min_numel": -1}, ["min_numel cannot be -1"]),
        ({"min_numel": 1.5}, ["min_numel cannot be 1.5"]),
        ({"dump_dir": True}, ["dump_dir cannot be True"]),
        ({"dump_dir": __file__}, ["dump_dir", "File exists"]),
        ({"dump_dir": "a\0b"}, ["dump_dir cannot be"]),
        ({"dump_dir": "~no-such-user/graphs"}, ["dump_dir cannot be"]),
        ({"disable_ops": 3}, ["disable_ops cannot be '3'"]),
        ({"disable_ops": torch.tensor(3)}, ["disable_ops cannot be tensor(3)"]),
        ({"disable_ops": "sofmax"}, ["Did you mean 'softmax'", "docs/ops.md"]),
        ({"enabled": "maybe"}, ["enabled cannot be 'maybe'"]),
        ({"min_numle": 0}, ["Did you mean 'min_numel'", "backend"]),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises(ValueError) as error:
        npufuse.fusion(**options)
    assert all(word in " ".join(str(error.value).split()) for word in words) and len(str(error.value)) < 400


def test_values_as_people_type_them():
    assert run(backend=" Ascend-Sim ", compile="BLOCKING", verify="No").launches


def test_a_backend_is_not_a_function():
    with pytest.raises(TypeError, match="keyword options"):
        npufuse.fusion("ascend-sim")


@pytest.mark.parametrize(("text", "is_off"), [("1", True), (" TRUE ", True), ("0", False), ("", False), ("no", False)])
def test_disable_variable(monkeypatch, text, is_off):
    monkeypatch.setenv("NPUFUSE_DISABLE", text)
    report = run()
    assert (report.launches == 0, report.ops_eager) == (is_off, 0)


def test_mistyped_variable(monkeypatch):
    monkeypatch.setenv("NPUFUSE_DISABLE", "yse")
    with pytest.raises(ValueError, match=r"NPUFUSE_DISABLE cannot be 'yse'\. Did you mean 'yes'"):
        run()


@pytest.mark.parametrize("names", ["softmax, layer_norm", [F.softmax, "torch.nn.functional.layer_norm"]])
def test_ops_are_named_as_people_write_them(names):
    with npufuse.fusion(min_numel=0, disable_ops=names) as report:
        F.layer_norm(torch.randn(4, 8).softmax(-1), (8,))
    assert {("_softmax", Refusal.DISABLED), ("native_layer_norm", Refusal.DISABLED)} <= reasons(report)


def test_a_block_that_is_not_enabled_does_nothing():
    report = run(enabled=False)
    assert (report.launches, report.ops_eager) == (0, 0)
    depth = npufuse.fusion(torch._C._len_torch_dispatch_stack, enabled="no", min_numel=0)
    assert depth() == 0 and depth.report.launches == 0


def test_which_options_fuse_all():
    asks = [{}, {"level": 1}, {"min_numel": 1 << 30}, {"verify": True}, {"backend": "ascend-sim"}]
    assert [parse(options).fuses_all for options in asks] == [False, False, True, True, True]


def test_a_caller_refuses_options_by_name():
    with pytest.raises(ValueError, match=r"'Poison' belongs to fusion.. blocks, and means nothing to it"):
        parse({"Poison": True}, "it", without=["poison"])
    assert not parse({}, "it", without=["poison"]).poison


def test_a_call_outside_any_block_does_not_end_another_threads():
    @npufuse.eager
    def depth(meanwhile):
        meanwhile()
        return torch._C._len_torch_dispatch_stack(), len(open_blocks.stack)

    with ThreadPoolExecutor(1) as pool, npufuse.fusion(min_numel=0):
        assert depth(lambda: pool.submit(depth, int).result()) == (0, 2)
