"""A part of sweep.py: the ops and modules for which a kernel's surroundings matter."""

from collections import Counter

import pytest
from hazards import sweep
from ops.interpreted import interpreted

NAMES = "chunk einsum cdist linalg.pinv matrix_exp tensor_split nn.functional.ctc_loss nn.Bilinear nn.GRUCell"


@pytest.mark.once
@pytest.mark.parametrize("name", NAMES.split())
def test_samples_agree_under_autocast_and_inference_mode(name):
    counts = Counter()
    with interpreted():
        info = next(each for each in (*sweep.op_db, *sweep.module_db) if each.name == name)
        assert list(sweep.mismatches(info, counts)) == []
    assert counts["launches"]
