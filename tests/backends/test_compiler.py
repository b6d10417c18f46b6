"""The host compiler runner, against the real compilers and against shell scripts that misbehave."""

import logging
import os
import select
import shutil
import signal
import subprocess
import sys
from unittest import mock

import pytest

from npufuse.backends import cache, compiler
from npufuse.backends.base import BuildError
from npufuse.backends.compiler import HostCompiler

pytestmark = pytest.mark.filterwarnings("error")

SOURCE = "int answer(void) { return 42; }"
SCRIPT = f"""
import sys
from pathlib import Path
from npufuse.backends.compiler import HostCompiler
library, compiled = HostCompiler("CC", "cc", [], Path(sys.argv[1])).library({SOURCE!r}, ".c")
print(library.answer(), compiled)
"""


@pytest.fixture
def cc(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("CC", "CXX", "NPUFUSE_COMPILE_TIMEOUT"):
        monkeypatch.delenv(name, raising=False)
    include = tmp_path / "include"
    include.mkdir()
    (include / "answer.h").write_text("#define ANSWER 40\n")
    return HostCompiler("CC", "cc", [], include)


@pytest.fixture
def fresh_fingerprint(cc):
    """The fingerprint that a new process would compute."""

    def forget():
        compiler._identity.cache_clear()
        compiler._machine.cache_clear()

    def compute(flags=()):
        forget()
        return HostCompiler("CC", "cc", flags, cc.include).fingerprint

    yield compute
    forget()


def start_process(cc):
    return subprocess.Popen([sys.executable, "-Werror", "-c", SCRIPT, cc.include], stdout=subprocess.PIPE, text=True)


def test_builds_once_and_a_hit_starts_no_process(cc, caplog):
    with caplog.at_level(logging.DEBUG, "npufuse"):
        library, compiled = cc.library(SOURCE, ".c")
    assert (library.answer(), compiled) == (42, True)
    assert "-shared -fPIC" in caplog.text
    with mock.patch("subprocess.Popen", side_effect=AssertionError):
        library, compiled = cc.library(SOURCE, ".c")
    assert (library.answer(), compiled) == (42, False)


def test_cpp_with_headers_flags_and_arguments_in_the_variable(cc, monkeypatch):
    cxx = HostCompiler("CXX", "c++", ["-DFLAG=2"], cc.include)
    source = '#include "answer.h"\nextern "C" int answer() { return ANSWER + FLAG + EXTRA; }'
    for extra in (100, 200):
        monkeypatch.setenv("CXX", f"env c++ '-DEXTRA= {extra}'")
        assert cxx.library(source, ".cpp")[0].answer() == 42 + extra


def test_fingerprint_covers_flags_and_headers(cc, fresh_fingerprint):
    seen = [fresh_fingerprint()]
    assert fresh_fingerprint() == seen[0]
    seen.append(fresh_fingerprint(["-O2"]))
    (cc.include / "answer.h").write_text("#define ANSWER 41\n")
    seen.append(fresh_fingerprint())
    assert len(set(seen)) == 3


def test_a_changed_compiler_builds_anew_even_behind_a_wrapper(cc, fake_cc, monkeypatch):
    path = fake_cc('cc "$@"')
    monkeypatch.setenv("CC", f"env {path}")
    assert [cc.library(SOURCE, ".c")[1] for _ in range(2)] == [True, False]
    os.utime(path, (0, 0))
    compiler._identity.cache_clear()
    assert cc.library(SOURCE, ".c")[1]


def test_fingerprint_tells_instruction_sets_apart_but_not_models(tmp_path, monkeypatch, fresh_fingerprint):
    monkeypatch.setattr(compiler, "_CPUINFO", tmp_path / "cpuinfo")

    def on(model, flags):
        (tmp_path / "cpuinfo").write_text(f"model\t\t: {model}\nflags\t\t: {flags}\n")
        return fresh_fingerprint()

    levels = ["sse2 avx2", "avx2 fma f16c avx512f", "avx2 fma f16c avx512f avx512vl avx512bw avx512dq"]
    assert len({on(17, flags) for flags in levels}) == len(levels)
    assert on(17, levels[2]) == on(85, levels[2] + " amx_tile")


def test_a_copied_cache_serves_a_machine_with_no_compiler(cc, tmp_path, monkeypatch):
    assert cc.version(".c") and cc.library(SOURCE, ".c")[1]
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(shutil.copytree(cache.directory(), tmp_path / "copy")))
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    library, compiled = cc.library(SOURCE, ".c")
    assert (library.answer(), compiled) == (42, False)
    for needs_compiler in (lambda: cc.library("int other;", ".c"), lambda: cc.version(".c")):
        with pytest.raises(BuildError, match="`cc` was not found"):
            needs_compiler()


@pytest.mark.parametrize(("usual", "name"), [("cc", "gcc"), ("cc", "clang"), ("c++", "g++"), ("c++", "clang++")])
def test_a_compiler_is_found_under_its_own_name(cc, tmp_path, monkeypatch, usual, name):
    (tmp_path / name).write_text(f'#!/bin/sh\nPATH="{os.environ["PATH"]}" exec cc "$@"\n')
    (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    found = HostCompiler("CXX", usual, [], cc.include)
    assert found.command() == (name,)
    assert found.library(SOURCE, ".c")[0].answer() == 42


@pytest.mark.parametrize(
    ("command", "cause"), [("no-such-cc", "was not found"), ("/", "cannot be run"), ("cc '", "is not a command")]
)
def test_missing_compiler(cc, monkeypatch, command, cause):
    monkeypatch.setenv("CC", command)
    with pytest.raises(BuildError, match=cause) as caught:
        cc.library(SOURCE, ".c")
    assert command in str(caught.value)
    assert "CC" in str(caught.value)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("seq 9999; echo 'error: no licence' >&2; exit 3", r"status 3 \(error: no licence\)"),
        (r"printf '\377 not UTF-8'; exit 1", "not UTF-8"),
        ("kill -11 $$", r"status -11 \(no output\)"),
        ("exit 0", "no usable library"),
        ('seq 999 > "$out"', "no usable library"),
        ('cc "$@" && truncate -s 2000 "$out"', "no usable library"),
    ],
    ids=["fails", "odd bytes", "killed", "no file", "junk", "truncated"],
)
def test_broken_compiler(cc, fake_cc, body, cause):
    fake_cc(body)
    with pytest.raises(BuildError, match=f"{cause}.*set CC"):
        cc.library(SOURCE, ".c")
    assert cache.usage() == (0, 0)


def test_bad_source_reports_its_first_error(cc):
    with pytest.raises(BuildError, match=r"\(kernel\.c:1:.*oops"):
        cc.library("int answer(void) { return oops; }", ".c")


def test_library_that_will_not_load(cc):
    with pytest.raises(BuildError, match=r"will not load.*absent"):
        cc.library("extern int absent; int answer(void) { return absent; }", ".c")
    assert cache.usage() == (0, 0)


@pytest.mark.parametrize(
    ("fault", "raised"), [(subprocess.TimeoutExpired("cc", 60), BuildError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_abandoned_compiler_is_killed_with_its_children(cc, fake_cc, fault, raised):
    fake_cc("sleep 100 & echo $!; wait")
    children = []

    def give_up(process, timeout):
        pid = int(process.stdout.readline())
        children.append((pid, os.dup(process.stdout.fileno())))
        raise fault

    with mock.patch("subprocess.Popen.communicate", give_up), pytest.raises(raised):
        cc.library(SOURCE, ".c")
    ((pid, pipe),) = children
    closed, _, _ = select.select([pipe], [], [], 30)  # The child holds the other end for as long as it lives.
    os.close(pipe)
    if not closed:
        os.kill(pid, signal.SIGKILL)
    assert closed


def test_hanging_compiler_is_waited_for_once(cc, fake_cc, monkeypatch):
    fake_cc("sleep 100")
    monkeypatch.setenv("NPUFUSE_COMPILE_TIMEOUT", "0.05")
    with mock.patch("subprocess.Popen", wraps=subprocess.Popen) as popen:
        for source in (SOURCE, "int other;"):
            with pytest.raises(BuildError, match=r"did not finish in 0\.05 s.*NPUFUSE_COMPILE_TIMEOUT"):
                cc.library(source, ".c")
    assert popen.call_count == 1
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setenv("NPUFUSE_COMPILE_TIMEOUT", "1e30")
    assert cc.library(SOURCE, ".c")[0].answer() == 42


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan", "inf"])
def test_bad_timeout(cc, monkeypatch, value):
    monkeypatch.setenv("NPUFUSE_COMPILE_TIMEOUT", value)
    with pytest.raises(BuildError, match=f"NPUFUSE_COMPILE_TIMEOUT.*{value}"):
        cc.library(SOURCE, ".c")


def test_truncated_cached_library_is_rebuilt(cc):
    assert start_process(cc).communicate()[0] == "42 True\n"
    (binary,) = cache.directory().glob("*.so")
    os.truncate(binary, 2000)
    assert start_process(cc).communicate()[0] == "42 True\n"


def test_eight_processes_build_the_same_kernel(cc, fake_cc, tmp_path):
    arrivals = tmp_path / "arrivals"
    fake_cc(f'echo >> "{arrivals}"; until [ $(wc -l < "{arrivals}") -ge 8 ]; do sleep 0.02; done; cc "$@"')
    processes = [start_process(cc) for _ in range(8)]
    assert [process.communicate()[0] for process in processes] == ["42 True\n"] * 8
    assert cache.usage().entries == 1
    assert not cc.library(SOURCE, ".c")[1]
