import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from npufuse.api import block as api
from npufuse.settings import OPTIONS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    """Each page runs in a process of its own, because a snippet may declare ops."""
    checks = {"internals.md": "def test_it(op_parity): op_parity(torch.nn.Softshrink(0.3), torch.randn(99))"}
    (tmp_path / "test_page.py").write_text(f"{snippets(page)}\ndef test_ran(): pass\n{checks.get(page.name, '')}")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_every_option_is_documented():
    reference = (ROOT / "docs/reference.md").read_text()
    assert "\n".join(option.row for option in OPTIONS.values()) in reference
    assert all(name in inspect.getdoc(api.fusion) for name in OPTIONS)
    assert list(inspect.signature(api.fusion).parameters) == ["function", *OPTIONS]


def test_the_annotated_kernel_is_real(tmp_path):
    x, w = torch.randn(512, 1024), torch.randn(1024)
    with api.fusion(dump_dir=tmp_path):
        _kept = x / (x * x).sum(-1, keepdim=True).sqrt() * w
    (dumped,) = tmp_path.glob("*.ir")
    assert dumped.read_text().strip() in re.sub(r" +# .*", "", (ROOT / "docs/internals.md").read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_source_files_exist(page):
    files = [
        path.as_posix() for folder in ("src", "tests", "tools", "benchmarks") for path in (ROOT / folder).rglob("*")
    ]
    named = re.findall(r"`((?:\w+/)+\w+\.(?:py|c|h))`", page.read_text())
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
