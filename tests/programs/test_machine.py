import pytest
from programs import machine


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_generated_programs_agree_with_eager(backend):
    totals = machine.run(60 if backend == "auto" else 25, backend, number=1)
    assert totals["launches"] >= totals["programs"] > 0
    assert totals["unbuilt"] == 0
