"""Whatever state the kernel cache is in, and however many use it, each gets its kernel."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

import attnkit
from attnkit.dispatch.disk_cache import cached
from attnkit.testing import check_results
from tests.ops.support import qkv

KERNEL = bytes(range(256)) * 64
KILLED_MID_WRITE = """
import os, signal
from attnkit.dispatch.disk_cache import cached
os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
cached("kind", ["key"], lambda: b"never finished")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def builds_needed():
    builds = []
    assert cached("kind", ["key"], lambda: builds.append(1) or KERNEL) == KERNEL
    return len(builds)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-1], lambda data: b"", lambda data: data[:99] + b"?" + data[100:]],
    ids=["truncated", "empty", "one byte"],
)
def test_a_damaged_entry_is_rebuilt_once(folder, damage):
    assert [builds_needed(), builds_needed()] == [1, 0]
    (entry,) = files_in(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [builds_needed(), builds_needed()] == [1, 0]


def test_a_folder_that_cannot_be_written(folder):
    # Permissions would not stop root.
    folder.write_text("a file where the folder should be")
    assert [builds_needed(), builds_needed()] == [1, 1]


def test_a_process_killed_while_it_writes_leaves_no_entry():
    assert subprocess.run([sys.executable, "-c", KILLED_MID_WRITE]).returncode == -signal.SIGKILL
    assert [builds_needed(), builds_needed()] == [1, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and needs NVRTC")
@pytest.mark.parametrize(
    "job", ["compile_only", pytest.param("call_on_the_gpu", marks=pytest.mark.gpu)]
)
def test_forked_processes_share_a_full_then_an_empty_cache(folder, job, request):
    def crowd(count, largest_file):
        command = [sys.executable, "-m", "tests.dispatch.crowd", job, str(count), str(largest_file)]
        environment = os.environ | {"ATTNKIT_BACKEND": "cuda"}
        run = subprocess.run(
            command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stderr
        return run.stdout.split()

    if job == "call_on_the_gpu" and attnkit.explain(*qkv(130, 130)).backend != "cuda":
        pytest.skip("needs Hopper")
    (digest,) = crowd(1, 1000)
    assert not files_in(folder)
    assert crowd(8, 0) == [digest] * 8
    assert len(files_in(folder)) == 1


def test_threads_that_make_their_first_call_together():
    attnkit.reload_policy()
    threads = 8
    together = Barrier(threads)
    inputs = [dict(zip("qkv", qkv(20 + n, 90 - n), strict=True)) for n in range(threads)]

    def call(arguments):
        together.wait()
        return [attnkit.attention(**arguments, causal=True) for _ in range(20)]

    with ThreadPoolExecutor(threads) as pool:
        for arguments, outs in zip(inputs, pool.map(call, inputs), strict=True):
            check_results({"out": outs[0]}, arguments | {"causal": True})
            assert all(out.equal(outs[0]) for out in outs)
