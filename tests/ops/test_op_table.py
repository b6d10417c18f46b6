from pathlib import Path

import pytest
import torch
from ops.op_table import table

ROOT = Path(__file__).parents[2]
IS_PINNED = f"torch=={torch.__version__.partition('+')[0]}" in (ROOT / "constraints.txt").read_text().split()


@pytest.mark.skipif(not IS_PINNED, reason="which foreach forms exist depends on the release of torch")
def test_the_table_in_the_docs_is_current():
    page = (ROOT / "docs" / "ops.md").read_text()
    assert f"\n{table()}\n\n" in page, "paste in the output of: PYTHONPATH=tests python -m ops.op_table"
