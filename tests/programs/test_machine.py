import pytest
import torch
from ops.interpreted import interpreted
from programs import loops, machine

import npufuse
from npufuse.runtime import flush


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_generated_programs_agree_with_eager(backend):
    totals = machine.run(60 if backend == "auto" else 25, backend, number=1)
    assert totals["launches"] >= totals["programs"] > 0
    assert totals["unbuilt"] == 0


@pytest.mark.parametrize(("target", "seeds"), [("interpreted", range(16)), ("auto", [4, 9]), ("ascend-sim", [4])])
def test_generated_loops_keep_eagers_values_memory_and_work(target, seeds):
    totals = loops.run(seeds, target)
    assert totals["runs"] <= totals["launches"] < totals["ops"] / 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("programs", [6, pytest.param(150, marks=pytest.mark.slow)])
def test_generated_programs_agree_with_eager_when_compiled(programs):
    with interpreted():
        totals = machine.run(programs, "auto", number=2, entrance="compiled")
    assert totals["launches"] >= totals["programs"] > 0


@pytest.mark.parametrize(
    ("target", "seeds"), [("auto", [2]), pytest.param("interpreted", range(40), marks=pytest.mark.slow)]
)
def test_generated_loops_agree_with_eager_when_compiled(target, seeds):
    totals = loops.run(seeds, target, "compiled")
    assert totals["runs"] <= totals["launches"] < totals["ops"] / 2


def test_a_plan_that_is_made_recorded_or_reused_gives_the_same_bits():
    def program(x):
        for _ in range(10):
            x = (x - x.mean(0)).tanh().softmax(-1) * x.var(1, keepdim=True).add(1).rsqrt()
        return x

    x, results = torch.randn(67, 45), []
    for earlier in ([], [61], [59, 61]):
        flush.plans.clear()
        for rows in [*earlier, len(x)]:
            with npufuse.fusion(min_numel=0) as report:
                result = program(x[:rows])
        results.append(result)
    assert report.launches and all(torch.equal(result, results[0]) for result in results)
