import os
import subprocess
import sys

import pytest
import torch

import npufuse
from npufuse.cli import main
from npufuse.runtime import builds

SCRIPT = """
import sys, torch, neighbour
if __name__ == "__main__":
    print(sys.argv[1:], (torch.ones(8) * neighbour.FACTOR + 1).sum().item())
    sys.exit(int(sys.argv[-1]))
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").write_text("FACTOR = 2")
    (tmp_path / "my train.py").write_text(SCRIPT)
    return str(tmp_path / "my train.py")


def python(*args, **environment):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, env=os.environ | environment)


def test_run_passes_on_the_arguments_and_the_exit_status(script):
    done = python("-m", "npufuse", "run", "--min-numel", "0", script, "--verify", "-h", "--", "3")
    assert (done.returncode, done.stdout) == (3, "['--verify', '-h', '--', '3'] 24.0\n")
    assert "npufuse: 4 ops fused into 1 launches" in done.stderr


def test_run_gives_the_script_what_python_would(tmp_path, monkeypatch):
    (tmp_path / "exits.py").write_text(
        "import atexit, pickle, sys\n"
        "class State: pass\n"
        "atexit.register(lambda: print(pickle.dumps(State())))\n"
        "print(__file__, __name__, __spec__, __package__, sys.argv, sys.path[0])\n"
    )
    monkeypatch.chdir(tmp_path)
    expected = python("exits.py").stdout
    assert "State" in expected and python("-m", "npufuse", "run", "exits.py").stdout == expected


@pytest.mark.parametrize("name", ["jobs.train", "jobs"])
def test_run_gives_a_module_what_python_would(name, tmp_path, monkeypatch):
    (package := tmp_path / "jobs").mkdir()
    (package / "__init__.py").write_text("import sys; SEEN = sys.argv[:]")
    for file in ("train.py", "__main__.py"):
        (package / file).write_text(
            "import sys\nfrom . import SEEN\n"
            "print(SEEN, __file__, __name__, __spec__.name, __package__, sys.argv, sys.path[0])\n"
        )
    monkeypatch.chdir(tmp_path)
    done = python("-m", "npufuse", "run", "--level", "1", "-m", name, "-m", "--verify")
    assert done.stdout == python("-m", name, "-m", "--verify").stdout != "" and "npufuse: 0 ops" in done.stderr


@pytest.mark.parametrize("name", ["no_such", "no_such.train", "train.py", "json.no_such", "email", ".", "sys"])
def test_run_names_a_missing_module(name, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    assert main(["run", "-m", name]) == 2
    assert capsys.readouterr().err.startswith(f"npufuse: there is no module '{name}")


def test_run_under_torchrun(script):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    done = python(*launcher, "-m", "npufuse", "run", "--min-numel=0", f"--json={script}.json", script, "0")
    assert done.returncode == 0 and done.stdout.count("24.0") == 2, done.stderr
    assert all(f"[rank {rank}] npufuse: 4 ops fused" in done.stderr for rank in (0, 1))
    assert all(os.path.getsize(f"{script}{rank}.json") for rank in ("", ".rank1"))


def test_run_names_mistakes(script, capsys, monkeypatch):
    assert main(["run", "no such script.py"]) == 2
    assert "there is no script at no such script.py" in capsys.readouterr().err
    assert main(["run", "--backend", "ascend", script]) == 2
    assert "Did you mean 'ascend-sim'" in capsys.readouterr().err
    monkeypatch.setenv("NPUFUSE_DISABLE", "maybe")
    assert main(["run", script]) == 2
    assert "NPUFUSE_DISABLE cannot be 'maybe'" in capsys.readouterr().err


def test_cache_shows_and_clears(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(tmp_path))
    builds.start.cache_clear()
    (tmp_path / "notes.txt").write_text("mine")
    with npufuse.fusion(min_numel=0):
        kept = torch.ones(3, dtype=torch.int8).neg()
    assert main(["cache"]) == 0 and kept[0] == -1
    assert f"{tmp_path}: " in (shown := capsys.readouterr().out) and " 0 kernels" not in shown
    assert main(["cache", "Clear"]) == 0
    assert f"{tmp_path}: 0 kernels" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_doctor_names_what_is_missing(monkeypatch, tmp_path, capsys):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "no-such-compiler")
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert "MISSING C compiler: the compiler `no-such-compiler` was not found; install" in out
    assert "MISSING kernel cache" in out and "chmod 700" in out
    assert all(name in out for name in ("ok      torch:", "torch_npu:", "CANN:", "chip:"))


def test_doctor_works_where_torch_does_not(tmp_path):
    (tmp_path / "torch.py").write_text("raise RuntimeError('Failed to load the backend extension: torch_npu')")
    done = python("-m", "npufuse", "doctor", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert done.returncode == 1 and "torch_npu needs CANN" in done.stdout, done.stderr


def test_selftest(monkeypatch, capsys):
    from npufuse.cli import selftest

    def wrong_when_fused(x, weight):
        return x + torch._C._len_torch_dispatch_stack()

    monkeypatch.setattr(selftest, "_BLOCKS", selftest._BLOCKS[1:2])
    assert main(["doctor", "--selftest"]) == 0
    out = capsys.readouterr().out
    assert out.count("rms_norm       bfloat16 ok      launches 1") == 2 and "All checks passed" in out
    monkeypatch.setattr(selftest, "_BLOCKS", [(wrong_when_fused, torch.float32)])
    assert main(["doctor", "--selftest"]) == 1
    assert "FAILED  AssertionError" in capsys.readouterr().out
