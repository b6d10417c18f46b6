"""Runs small programs eagerly and in a block. They share a few formulas, so that few kernels are compiled."""

import functools
import os
import subprocess
import sys

import torch

import npufuse
from npufuse.backends import cache, compiler, devices
from npufuse.engine import builds
from npufuse.engine.flush import plans
from npufuse.lower import signature
from npufuse.testing import assert_same

SIZE = 96


def block(**options):
    return npufuse.fusion(min_numel=0, **options)


def sample(*shape):
    """Small whole numbers, so that any order of arithmetic gives the same bits. It is never pending."""
    return torch.randint(-8, 9, shape or (SIZE,), dtype=torch.float32)


def pending(*shape):
    return sample(*shape) * 2 + 1


def whole(*numbers):
    """These numbers as a pending int64 result."""
    return torch.tensor(numbers) + 0


def check(program, /, *args, **kwargs):
    torch.manual_seed(0)
    expected = program(*args, **kwargs)
    torch.manual_seed(0)
    with block() as report:
        actual = program(*args, **kwargs)
    assert_same(actual, expected)
    assert report.launches, report
    return report


def as_eager(program):
    """Makes a test of a program: in a block it must return what it does outside, and kernels must run."""

    @functools.wraps(program)
    def test(*args, **kwargs):
        check(program, *args, **kwargs)

    return test


def outcome(action):
    try:
        return action()
    except Exception as error:
        return type(error), str(error)


def raised(action):
    try:
        action()
    except Exception as error:
        return type(error), str(error)
    raise AssertionError("nothing was raised")


def restart():
    """Forgets what a new process would not know."""
    for memo in (devices.host, signature.signature_of, builds.start, compiler._machine):
        memo.cache_clear()
    for known in (plans, builds._warned, cache._warned, compiler._hangs):
        known.clear()


def run_python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result
