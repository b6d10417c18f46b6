"""Native code sees what eager would show it, with no wrapper around it."""

import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from hazards.harness import block, sample
from torch.utils.dlpack import to_dlpack

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def extension(request):
    """It takes the compiler half a minute, so it is kept in pytest's cache."""
    source, root = Path(__file__).with_name("extension.cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + bytes(root) + torch.__version__.encode()).hexdigest()[:16]
    library = request.config.cache.mkdir("extension") / f"{key}.so"
    if not library.exists():
        includes = root / "include", root / "include/torch/csrc/api/include", sysconfig.get_paths()["include"]
        command = ["c++", "-std=c++20", "-fopenmp", "-shared", "-fPIC", source, *[f"-I{each}" for each in includes]]
        command += [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]
        subprocess.run([*command, "-o", built := library.with_suffix(f".{os.getpid()}")], check=True)
        built.rename(library)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    spec = importlib.util.spec_from_file_location("extension", library)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    yield module
    torch.set_num_threads(threads)


def ones():
    return torch.ones_like(sample())


READERS = ["typed", "untyped", "accessor", "storage", "own_result", "all_workers", "one_worker", "own_thread"]


def test_reads_and_writes(extension):
    """One test, so that one process builds the extension."""
    for name in READERS + ["all_workers"] * 30:  # There, a worker races with its leader, who has the GIL.
        x, read = ones(), getattr(extension, name)
        view = x[:]
        with block() as report:
            result = read(x * 2 + 1)
            x.mul_(2).add_(3)
            assert (result, read(view)) == (3, 5), name
        assert report.launches >= 2, name

    x = ones()
    with block() as report:
        result = x * 2 + 1
        extension.overwrite(x)
    assert (result[0], x[0], report.launches) == (3, 50, 1)

    x = ones()
    handle = x.untyped_storage()
    with block():
        x.mul_(2).add_(1)
        assert extension.bare(handle) == 3

    with block():
        assert extension.around_an_op(ones()) == extension.around_an_op_on_its_own_number() == 3
    assert block()(extension.around_an_op)(ones()) == 3

    x = ones()
    with block():
        extension.remember(x)
    with block():
        x.mul_(2).add_(1)
        assert extension.recall() == 3

    x = ones()
    with block():
        result = x * 2 + 1
        with pytest.raises(RuntimeError, match="holds the GIL"):
            extension.own_thread_under_the_gil(result)
    assert result[0] == 3


def test_functions_saved_before_the_block():
    x, state, generator = ones(), torch.Generator().manual_seed(5).get_state(), torch.Generator()
    read = x.tolist
    with block() as report:
        x.mul_(2).add_(1)
        assert read()[0] == 3
        assert torch.from_dlpack(to_dlpack(ones() * 2 + 1))[0] == 3
        generator.set_state(state.clone())
    assert torch.equal(generator.get_state(), state) and report.launches >= 2
