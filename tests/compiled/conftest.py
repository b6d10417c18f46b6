import pytest
import torch

import npufuse


@pytest.fixture(autouse=True)
def fresh_compiler():
    npufuse.compiled_report(reset=True)
    yield
    torch.compiler.reset()
