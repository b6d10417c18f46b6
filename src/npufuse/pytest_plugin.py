"""The `op_parity` fixture. Pytest loads this in every run, so it imports torch only when a test asks for it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import pytest


@pytest.fixture(scope="session")
def op_parity() -> Callable[..., Any]:
    """`op_parity(function, *args)` checks that the function fuses on each backend, and behaves as in eager."""
    return import_module("npufuse.testing").assert_parity
