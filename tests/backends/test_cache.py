"""The disk cache, with plain bytes standing in for binaries."""

import errno
import os
import resource
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import TestCase, mock

import pytest

from npufuse.backends import cache
from npufuse.backends.base import BuildError, ShortageError


@pytest.fixture(autouse=True)
def no_unexpected_warning(caplog):
    yield
    assert not caplog.get_records("call")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    path = tmp_path / "parent" / "cache"
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", str(path))
    return path


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    path = tmp_path / "scratch"
    path.mkdir()
    monkeypatch.setenv("TMPDIR", str(path))
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    return path


def fetch(source="kernel", fingerprint="cpu", load=Path.read_text):
    return cache.fetch(source, fingerprint, ".bin", lambda path: path.write_text(source), load)


def assert_builds_with_one_warning(folder, cause, load=Path.read_text):
    with TestCase().assertLogs("npufuse", "WARNING") as caught:
        assert fetch(load=load) == ("kernel", True)
        assert fetch("other", load=load) == ("other", True)
    (warning,) = caught.output
    for part in (str(folder), cause, "Set NPUFUSE_CACHE_DIR"):
        assert part in warning


@pytest.mark.parametrize(
    ("chosen", "xdg", "expected"),
    [
        ("/chosen", "/xdg", "/chosen"),
        ("~/kernels", "/xdg", "/home/user/kernels"),
        ("relative", "/xdg", "relative"),
        (" ", "/xdg", "/xdg/npufuse"),
        ("", "", "/home/user/.cache/npufuse"),
        ("", "relative", "/home/user/.cache/npufuse"),
    ],
)
def test_directory_follows_the_environment(monkeypatch, chosen, xdg, expected):
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.setenv("NPUFUSE_CACHE_DIR", chosen)
    monkeypatch.setenv("XDG_CACHE_HOME", xdg)
    assert cache.directory() == Path.cwd() / expected


def test_user_without_a_home_gets_a_temporary_folder(monkeypatch, scratch):
    for name in ("HOME", "NPUFUSE_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with mock.patch("pwd.getpwuid", side_effect=KeyError):
        assert cache.directory().parent == scratch


def test_key_is_source_fingerprint_and_version(monkeypatch, scratch):
    assert fetch() == ("kernel", True)
    assert fetch() == ("kernel", False)
    assert fetch("other") == ("other", True)
    assert fetch(fingerprint="another cpu") == ("kernel", True)
    monkeypatch.setattr(cache, "__version__", "next")
    assert fetch() == ("kernel", True)
    assert not any(scratch.iterdir())


@pytest.mark.parametrize("pattern", ["*.bin", "*.sha256"])
@pytest.mark.parametrize("content", ["", "ker", "kernal", None])
def test_damaged_entry_is_rebuilt_and_never_loaded(folder, pattern, content):
    fetch()
    (path,) = folder.glob(pattern)
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    seen = []
    assert fetch(load=lambda path: seen.append(path.read_text())) == (None, True)
    assert seen == ["kernel"]
    assert fetch() == ("kernel", False)


def test_intact_entry_that_will_not_load_is_rebuilt():
    fetch()
    assert fetch(load=mock.Mock(side_effect=[OSError("needs a newer libc"), "loaded"])) == ("loaded", True)


def test_new_binary_that_will_not_load_is_an_error_and_is_not_kept():
    with pytest.raises(BuildError, match=r"will not load.*junk"):
        fetch(load=mock.Mock(side_effect=OSError("junk")))
    assert cache.usage() == (0, 0)


def test_failed_build_leaves_nothing(scratch):
    def build(path):
        path.write_text("ker")
        raise BuildError("the cause")

    with pytest.raises(BuildError, match="the cause"):
        cache.fetch("kernel", "cpu", ".bin", build, Path.read_text)
    assert cache.usage() == (0, 0)
    assert not any(scratch.iterdir())


@pytest.mark.parametrize("moment", ["Path.write_text", "os.replace"], ids=["building", "publishing"])
def test_killed_process_leaves_only_temporaries_that_get_swept(tmp_path, monkeypatch, moment):
    script = f"""
import os, signal
from pathlib import Path
from npufuse.backends import cache
{moment} = lambda *_: signal.raise_signal(signal.SIGKILL)
cache.fetch("kernel", "cpu", ".bin", lambda path: path.write_text("kernel"), Path.read_text)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    left = set(tmp_path.rglob("*.tmp"))
    assert left
    assert fetch() == ("kernel", True)
    assert set(tmp_path.rglob("*.tmp")) == left  # They might belong to a build that is still running.

    for path in left:
        os.utime(path, (0, 0))
    monkeypatch.setattr(cache, "_room", {})  # As in a new process.
    fetch("other")
    assert not list(tmp_path.rglob("*.tmp"))


def test_threads_building_the_same_kernel_all_succeed():
    barrier = threading.Barrier(8, timeout=60)

    def build(path):
        barrier.wait()
        path.write_text("kernel")

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: cache.fetch("kernel", "cpu", ".bin", build, Path.read_text), range(8)))
    assert results == [("kernel", True)] * 8
    assert fetch() == ("kernel", False)


def test_entry_removed_just_before_its_load_is_no_fault():
    def load(path):
        cache.clear()
        return path.read_text()

    assert fetch(load=load) == ("kernel", True)


def test_least_recently_used_entry_is_evicted(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    a, b, c, d = (letter * 1000 for letter in "abcd")
    for age, source in enumerate((a, b, c)):
        fetch(source)
        (entry,) = [path for path in folder.glob("*.bin") if path.read_text() == source]
        for path in folder.glob(f"{entry.name}*"):
            os.utime(path, (age, age))
    fetch(a)
    fetch(d)
    assert {path.read_text() for path in folder.glob("*.bin")} == {a, c, d}
    assert len(list(folder.iterdir())) == 6


def test_bound_holds_without_a_scan_per_build(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 100_000)
    with mock.patch("os.listdir", wraps=os.listdir) as listdir:
        for number in range(150):
            fetch(f"{number:1000}")
    assert listdir.call_args_list.count(mock.call(folder)) <= 30
    assert 90_000 < cache.usage().bytes <= 100_000


def test_usage_and_clear_see_only_our_files(folder):
    cache.clear()
    assert cache.usage() == (0, 0)
    assert not folder.exists()
    fetch()
    fetch("other")
    size = sum(path.stat().st_size for path in folder.iterdir())
    theirs = {folder / name for name in ("notes.tmp", "npufuse-0.1.0.tar.gz", "0" * 32 + ".so")}
    for path in theirs:
        path.write_text("precious")
    assert cache.usage() == (2, size)
    cache.clear()
    assert set(folder.iterdir()) == theirs


def test_cache_is_private_whatever_the_umask(folder):
    previous = os.umask(0)
    try:
        fetch()
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, folder.parent)} == {0o700}
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777], ids=oct)
def test_folder_that_others_can_write_is_neither_read_nor_written(folder, mode):
    fetch()
    before = {path: path.stat().st_ctime_ns for path in folder.iterdir()}
    folder.chmod(mode)
    assert_builds_with_one_warning(folder, "other users can write")
    with pytest.raises(PermissionError, match="other users can write"):
        cache.clear()
    assert {path: path.stat().st_ctime_ns for path in folder.iterdir()} == before


def test_folder_of_another_user_is_refused(folder):
    fetch()
    with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
        assert_builds_with_one_warning(folder, "another user")
    assert cache.usage().entries == 1


def test_entry_that_others_can_write_is_replaced(folder):
    fetch()
    (entry,) = folder.glob("*.bin")
    entry.chmod(0o666)
    assert fetch() == ("kernel", True)
    assert fetch() == ("kernel", False)


@pytest.mark.parametrize("depth", [0, 1])
def test_regular_file_in_the_way(folder, depth):
    file = (folder, folder.parent)[depth]
    file.parent.mkdir(exist_ok=True)
    file.write_text("precious")
    assert_builds_with_one_warning(folder, "ot a directory")
    assert cache.usage() == (0, 0)
    assert file.read_text() == "precious"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)
def test_full_or_unwritable_folder_still_serves_hits(folder, code):
    fetch("old")
    before = set(folder.iterdir())
    error = OSError(code, os.strerror(code))
    with mock.patch("os.replace", side_effect=error), mock.patch("os.utime", side_effect=error):
        assert_builds_with_one_warning(folder, os.strerror(code))
        assert fetch("old") == ("old", False)
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("error", [OSError("failed to map segment"), OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))])
def test_lack_of_memory_in_a_load_is_not_blamed_on_the_compiler(is_cached, error):
    if is_cached:
        fetch()
    with pytest.raises(ShortageError, match="short of memory"):
        fetch(load=mock.Mock(side_effect=error))
    assert fetch() == ("kernel", not is_cached)


def test_no_space_anywhere_is_a_build_error():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(BuildError, match=r"File too large.*TMPDIR"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2, limits[1]))
        try:
            fetch()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
