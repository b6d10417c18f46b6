"""TorchScript, Dynamo and Inductor, inside and around a block."""

import io
from pathlib import Path

import pytest
import torch
from hazards.harness import SIZE, as_eager, block, pending, run_python, sample
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

SCRIPT = """
def peek(x: Tensor):
    given: List[float] = x.tolist()
    own: List[float] = (x * 2).tolist()
    return given, own
"""


class Peek(nn.Module):
    def forward(self, x):
        own: list[float] = (x * 2).tolist()
        return own


@as_eager
def test_script_reads_its_argument_and_its_own_result():
    return torch.jit.CompilationUnit(SCRIPT).peek(pending()), torch.jit.script(Peek())(pending())


@pytest.mark.parametrize("save", [torch.jit.save, lambda module, file: file.write(module.save_to_buffer())])
@as_eager
def test_saved_script_holds_updated_weights(save):
    module, file = torch.jit.script(nn.Linear(8, SIZE // 8)), io.BytesIO()
    module.weight.data.mul_(2).add_(1)
    save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue())).state_dict()


@pytest.mark.parametrize("kind", ["module", "function"])
@as_eager
def test_trace_saved_to_a_path_holds_updated_tensors(tmp_path, kind):
    linear, x = nn.Linear(8, SIZE // 8).requires_grad_(False), sample(2, 8)
    traced = torch.jit.trace(linear if kind == "module" else lambda x: linear(x), x)
    linear.weight.mul_(2).add_(1)
    traced.save(str(tmp_path / "traced"))
    return torch.jit.load(tmp_path / "traced")(x)


@as_eager
def test_trace():
    constant = pending()
    function = torch.jit.trace(lambda x: x * 2 + constant, pending())
    module = torch.jit.trace(nn.Linear(8, SIZE // 8), pending(2, 8))
    frozen = torch.jit.freeze(module.eval())
    return function(pending()), module(pending(2, 8)), frozen(pending(2, 8)), str(function.graph).count("value={2}")


@pytest.fixture
def graphs():
    """A Dynamo backend that keeps the graphs that it is given."""

    class Graphs(list):
        __name__, __hash__, __eq__ = "graphs", object.__hash__, object.__eq__

        def __call__(self, module, inputs):
            self.append(module)
            return module.forward

    yield Graphs()
    torch.compiler.reset()


def test_function_is_compiled_once_inside_and_outside(graphs):
    compiled, x = torch.compile(lambda x: x * 2 + 1, backend=graphs, fullgraph=True), sample()
    for _ in range(2):
        with block() as report:
            inside = compiled(x * 2)
        assert torch.equal(inside, compiled(x * 2))
        assert report.launches
    assert len(graphs) == 1 or (len(graphs) == 2 and torch.__version__ < "2.13")  # See docs/limits.md.


@pytest.mark.parametrize("method", ["tolist", "item", "numpy", "data_ptr"])
def test_dynamo_treats_guarded_methods_as_it_does_the_originals(graphs, method):
    def function(x):
        y = x * 2 + 1
        getattr(y[0], method)(), getattr(torch.Tensor, method)(y[0])
        return y + 1, (y * 2)[:9].tolist()

    x = sample()
    expected = torch.compile(function, backend=graphs)(x)
    outside = [graph.code for graph in graphs]
    graphs.clear()
    torch.compiler.reset()
    with block() as report:
        actual = torch.compile(function, backend=graphs)(x)
    torch.testing.assert_close(actual, expected)
    assert [graph.code for graph in graphs] == outside
    assert report.launches


def test_compile_around_a_block(graphs):
    def with_block(x):
        with block() as report:
            return (x * 2 + 1)[:9].tolist(), report

    decorated, x = block()(lambda x: x * 2 + 1), sample()
    for calls in (1, 2):
        values, report = torch.compile(with_block, backend=graphs)(x)
        assert values == torch.compile(decorated, backend=graphs)(x)[:9].tolist() == (x * 2 + 1)[:9].tolist()
        assert (report.launches, decorated.report.launches) == (1, calls)


@as_eager
def test_cond():
    x = pending()
    return [torch.cond(flag, lambda y: y * 2, lambda y: y + 1, (x,)) for flag in (x > 0)[:4]]


@as_eager
def test_export():
    model = nn.Linear(8, SIZE // 8)
    model.weight.data.mul_(2).add_(1)
    program = torch.export.export(model, (pending(2, 8),))
    return program.graph_module.code, program.module()(pending(2, 8))


@pytest.mark.once
def test_inductor_first_imported_inside_the_block():
    assert run_python(Path(__file__).with_name("with_inductor.py")).stdout.strip() == "agreed"
