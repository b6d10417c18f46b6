"""Run by test_faults.py: it first needs its kernels after the main thread has ended, and leaves a block open."""

import atexit
import threading

import torch

import npufuse

x = torch.ones(1)


def compute(place):
    with npufuse.fusion(min_numel=0) as report:
        result = x * 2 + 1
    print(place, result.tolist(), report.launches)


def outlive_the_main_thread():
    threading.main_thread().join()
    compute("thread")


threading.Thread(target=outlive_the_main_thread).start()
atexit.register(compute, "new block")
atexit.register(lambda: print("open block", pending.tolist(), report.launches))
report = npufuse.fusion(min_numel=0).__enter__()
pending = x + x + x
