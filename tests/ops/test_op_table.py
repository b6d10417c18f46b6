from pathlib import Path

import pytest
import torch
from ops.op_table import PAGE, updated

ROOT = Path(__file__).parents[2]
IS_PINNED = f"torch=={torch.__version__.partition('+')[0]}" in (ROOT / "constraints.txt").read_text().split()


@pytest.mark.skipif(not IS_PINNED, reason="which foreach forms exist depends on the release of torch")
def test_the_tables_in_the_docs_are_current():
    page = PAGE.read_text()
    assert updated(page) == page, "run: PYTHONPATH=tests python -m ops.op_table"
