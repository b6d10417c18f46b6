import os

import pytest
from hypothesis import HealthCheck, settings

# A result is NaN until it is computed, so that a missed flush cannot pass on leftover memory.
os.environ["NPUFUSE_POISON"] = "1"

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    import torch

    from npufuse.api import scope

    assert not scope.why_unguarded()  # Before a test can take the compiler away, which would last.
    torch.manual_seed(0)
    scope.with_statements.children.clear()  # What one test's blocks learnt must not make another's step aside.


@pytest.fixture(params=["auto", "ascend-sim"])
def backend(request):
    return request.param


@pytest.fixture
def fake_cc(tmp_path, monkeypatch):
    """Points CC at a shell script, in which $out is the library to write."""

    def install(body):
        path = tmp_path / "fake-cc"
        path.write_text(f"#!/bin/sh\nfor out; do :; done\n{body}\n")
        path.chmod(0o700)
        monkeypatch.setenv("CC", str(path))
        return path

    return install
