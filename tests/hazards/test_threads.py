"""Other threads, forked children and DataLoader workers."""

import asyncio
import logging
import multiprocessing
import os
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import QueueHandler
from multiprocessing.pool import ThreadPool

import pytest
import torch
from hazards.harness import SIZE, as_eager, block, pending, sample
from torch.utils.data import DataLoader

from npufuse.frontend.mode.queue import queue as pending_calls
from npufuse.runtime import flush
from npufuse.torch_private import mode_count

PATIENCE = 120


def work(x):
    """It reads a result and overwrites an input."""
    return torch.ones(SIZE).add_(x[0]), x[1].zero_()


def job():
    x = sample()
    return x * 2 + 1, x


class Waiting(threading.Thread):
    def __init__(self, action):
        super().__init__(daemon=True)
        self.action = action
        self.start()

    def run(self):
        self.outcome = self.action()

    def result(self):
        self.join(PATIENCE)
        assert not self.is_alive()
        return self.outcome


@as_eager
def test_thread_started_after_the_op():
    x = job()
    return Waiting(lambda: work(x)).result()


@as_eager
def test_queue():
    inbox = queue.Queue()
    worker = Waiting(lambda: work(inbox.get()))
    inbox.put(job())
    return worker.result()


@as_eager
def test_event():
    ready, box = threading.Event(), []
    worker = Waiting(lambda: ready.wait() and work(box[0]))
    box.append(job())
    ready.set()
    return worker.result()


@as_eager
def test_op_made_while_holding_a_condition():
    condition, box = threading.Condition(), []

    def consume():
        with condition:
            condition.wait_for(lambda: box)
        return work(box[0])

    worker = Waiting(consume)
    with condition:
        box.append(job())
        condition.notify_all()
    return worker.result()


@as_eager
def test_executor_whose_thread_is_running():
    with ThreadPoolExecutor(1) as pool:
        return [pool.submit(work, job()).result() for _ in range(3)]


@pytest.mark.parametrize("method", ["apply", "map", "imap", "imap_unordered", "starmap", "map_async", "starmap_async"])
@as_eager
def test_thread_pool(method):
    with ThreadPool(1) as pool:
        result = getattr(pool, method)(work, [[job()] if "star" in method else job()])
        return list(result.get() if "async" in method else result)


@as_eager
def test_event_loop_on_another_thread():
    loop, done = asyncio.new_event_loop(), queue.SimpleQueue()
    worker = Waiting(loop.run_forever)
    loop.call_soon_threadsafe(lambda x: done.put(work(x)), job())
    result = done.get(timeout=PATIENCE)
    loop.call_soon_threadsafe(loop.stop)
    worker.result()
    loop.close()
    return result


@pytest.mark.parametrize("read", [lambda t: t.tolist(), lambda t: t[0].item(), lambda t: int(t[0]), str])
@as_eager
def test_guarded_read_needs_no_hand_over(read):
    inbox = queue.SimpleQueue()
    worker = Waiting(lambda: read(inbox.get()))
    inbox.put(pending())
    return worker.result()


@pytest.mark.once
def test_threads_with_blocks_of_their_own_share_an_input_and_an_executor():
    shared, interval = sample(), sys.getswitchinterval()
    expected = (shared * 2 + 1).tolist()

    def loop(size):
        launches = 0
        for _ in range(40):
            with block() as report:
                mine, other = shared * 2 + 1, pending(size)
                assert pool.submit(torch.clone, mine).result().tolist() == expected
                again = shared * 2 + 1
            assert again.tolist() == expected
            assert not other.isnan().any()
            launches += report.launches
        return launches

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            workers = [Waiting(lambda size=size: loop(size)) for size in (5, 6, 7)]
            assert all(worker.result() for worker in workers)
    finally:
        sys.setswitchinterval(interval)


def test_thread_with_no_calls_never_waits_for_a_flush():
    with block():
        result = pending()
        with pending_calls.lock:
            assert Waiting(lambda: queue.Queue().put(1) or True).result()
    assert not result.isnan().any()


@pytest.mark.once
def test_flush_may_log_to_the_queue_that_caused_it(monkeypatch):
    handler, prepare = QueueHandler(queue.Queue()), flush.prepare
    logger = logging.Logger("queued")
    logger.addHandler(handler)
    monkeypatch.setattr(flush, "prepare", lambda *args: (logger.warning("from the flush"), prepare(*args))[1])

    def program():
        with block():
            result = pending(SIZE // 3, 17, 3)
            logger.warning("from the program")
            return result

    assert not Waiting(program).result().isnan().any()
    assert handler.queue.qsize() == 2


def test_callback_that_runs_after_its_block():
    future, x = torch.futures.Future(), sample()
    with block():
        chained = future.then(lambda done: done.value() * 2 + 1)
    future.set_result(x)
    assert torch.equal(chained.wait(), x * 2 + 1)


def test_generator_with_a_block_finishes_on_another_thread():
    def steps():
        with block():
            yield pending()

    def program():
        generator = steps()
        result = next(generator)
        Waiting(generator.close).result()
        assert not result.isnan().any()
        with block() as report:
            later = pending()
        return report.launches, mode_count(), later.isnan().any()

    assert Waiting(program).result() == (1, 0, False)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_sees_results_and_runs_as_outside_a_block():
    x = sample()
    expected = x * 2 + 1
    child = -1
    try:
        with block() as report:
            result = x * 2 + 1
            child = os.fork()
            is_plain = mode_count() == 0 and "tolist" not in vars(torch.Tensor)
        if child == 0:
            with block() as own:
                again = x * 2 + 1
            os._exit(
                0 if is_plain and own.launches and torch.equal(result, expected) and torch.equal(again, expected) else 1
            )
    finally:
        if child == 0:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert report.launches == 1


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = pending(6, SIZE)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] * 2 + 1


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader")
@pytest.mark.parametrize("workers", [0, 2])
@as_eager
def test_data_loader(workers):
    return [batch * 2 + 1 for batch in DataLoader(Rows(), batch_size=2, shuffle=True, num_workers=workers)]


@pytest.mark.filterwarnings("ignore:.*fork")
@as_eager
def test_tensors_sent_to_a_running_process():
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def serve():
        x = theirs.recv()
        theirs.send(x.tolist())
        theirs.recv()
        theirs.send(x.tolist())

    child = context.Process(target=serve, daemon=True)
    child.start()
    ours.send(x := pending())
    first = ours.poll(PATIENCE) and ours.recv()
    x.mul_(2).add_(1)
    ours.send("again")
    second = ours.poll(PATIENCE) and ours.recv()
    child.join()
    return first, second
