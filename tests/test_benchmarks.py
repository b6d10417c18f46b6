"""What the benchmarks write into the manual."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_publishing_replaces_a_table_and_its_summary(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import publish

    (tmp_path / "docs").mkdir()
    for name in ("README.md", "docs/performance.md"):
        shutil.copy(ROOT / name, tmp_path / name)
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    for speeds in ((7.0, 7.0, 7.0), (0.5, 2.0, 8.0)):
        rows = {f"job {at}": {"Eager, ms": "1,000.0", "Block, x eager": speed} for at, speed in enumerate(speeds)}
        publish.publish("models", publish.markdown("Job", rows))
    page = (tmp_path / "docs/performance.md").read_text()
    assert page.count("| job 0 |") == 1 and "| job 2 | 1,000.0 | 8.00 |\n| **Geometric mean** |  | 2.00 |\n\n" in page
    assert "| Whole jobs in a block, over eager | 3 | 2.00x | 0.50x | 8.00x |" in (tmp_path / "README.md").read_text()
