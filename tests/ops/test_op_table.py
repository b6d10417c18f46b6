from pathlib import Path

from ops.op_table import table


def test_the_table_in_the_docs_is_current():
    page = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    assert f"\n{table()}\n\n" in page, "paste in the output of: PYTHONPATH=tests python -m ops.op_table"
