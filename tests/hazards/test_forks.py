"""The owner of what happens at a fork."""

import os
import threading

import pytest

from npufuse import forks

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.mark.once
def test_child_finds_free_a_lock_that_another_thread_held():
    lock, forgotten = forks.unlocked_in_child(threading.RLock()), threading.RLock()
    holder = threading.Thread(target=lambda: (lock.acquire(), forgotten.acquire()))
    holder.start()
    holder.join()
    if not (child := os.fork()):
        os._exit(lock.acquire(blocking=False) + 2 * forgotten.acquire(blocking=False))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert not lock.acquire(blocking=False)
