"""`run` as a batch job, and `compare` for a whole script."""

import json
import re
import signal
import subprocess
import sys

import pytest

from npufuse.cli import main

WORK = "import os, signal, sys, torch\n(torch.ones(8) * 2 + 1).sum().item()\n"


@pytest.fixture
def job(tmp_path):
    def run(body, command="run"):
        (tmp_path / "job.py").write_text(WORK + body)
        arguments = ["-m", "npufuse", command, "--min-numel", "0", "--json", "out/the report.json", "job.py", "a b"]
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=100)
        return done, json.loads((tmp_path / "out/the report.json").read_text() or "null")

    return run


def test_a_terminated_job_reports_and_dies_of_its_signal(job):
    done, report = job("os.chdir('/')\nos.kill(os.getpid(), signal.SIGTERM)\nprint('survived')")
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "")
    assert done.stderr.count("4 ops fused") == 1 and "ended by SIGTERM" in done.stderr
    assert (report["ops_fused"], report["signal"]) == (4, "SIGTERM") and report["seconds"] > 0 < report["peak_bytes"]


def test_a_job_that_hangs_in_native_code_is_terminated_too(job):
    done, report = job(
        "import ctypes, threading\n"
        "lock, mutex = ctypes.CDLL(None).pthread_mutex_lock, ctypes.create_string_buffer(64)\n"
        "threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()\n"
        "lock(mutex), lock(mutex)\n"
    )
    assert (done.returncode, report["ops_fused"]) == (-signal.SIGTERM, 4)


def test_the_script_and_its_children_keep_their_own_signal_handling(job):
    done, report = job(
        "for end in (lambda: os.kill(os.getpid(), signal.SIGTERM), sys.exit):\n"
        "    if not (child := os.fork()): end()\n"
        "    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)\n"
        "assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL\n"
        "assert signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)) is signal.SIG_DFL\n"
        "sys.stdout.close()\n"
        "os.kill(os.getpid(), signal.SIGTERM)\n"
    )
    assert (done.returncode, done.stdout) == (7, "-15\n0\n"), done.stderr
    assert done.stderr.count("ops fused") == 1 and (report["ops_fused"], report["signal"]) == (4, None)


def test_a_bad_file_is_refused_before_the_job_runs(tmp_path, capsys):
    (tmp_path / "job.py").write_text("raise AssertionError")
    assert main(["run", "--json", str(tmp_path), str(tmp_path / "job.py")]) == 2
    assert "cannot write to" in capsys.readouterr().err


def test_compare_gives_both_times_and_both_peaks(job, monkeypatch):
    monkeypatch.delenv("NPUFUSE_POISON")  # It would write to results that are never stored.
    done, runs = job("print(sys.argv[1:], (torch.ones(1 << 25) * 2 + 1).sum().item())", "compare")
    assert done.returncode == 0 and done.stdout.count("['a b'] 100663296.0") == 2, done.stderr
    assert re.findall(r"^(\w+): [\d.]+ m?s, peak memory [\d,]+ MiB$", done.stdout, re.M) == ["eager", "fused"]
    assert (runs["eager"]["ops_fused"], runs["fused"]["ops_fused"]) == (0, 8)
    assert runs["eager"]["peak_bytes"] > runs["fused"]["peak_bytes"] + (128 << 20)
    assert f"{runs['speedup']:.2f}x eager's speed" in done.stdout and done.stderr.count("Verdict") == 1


def test_compare_passes_on_a_failure(job):
    done, runs = job("sys.exit(3)", "compare")
    assert (done.returncode, runs) == (3, None) and "the fused run ended with status 3" in done.stderr
