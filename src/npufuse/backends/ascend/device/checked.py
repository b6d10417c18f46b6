"""Backends that hand out only kernels that have given the host's answers on their device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch_npu import npu

from npufuse.backends.ascend.backend import AscendBackend, AscendProgram, Runtime
from npufuse.backends.ascend.cube import MixedKernel, MixedProgram
from npufuse.backends.ascend.cube_backend import CubeBackend
from npufuse.backends.ascend.device import acl, known_answer
from npufuse.backends.ascend.device.torch_npu_private import drained_stream, key_of, selected
from npufuse.backends.base import BuildError
from npufuse.ir.kernel import Kernel


class Examiner:
    """Sets a thread up to build and test a kernel, apart from the user's work."""

    def __init__(self, index: int) -> None:
        self._bench = known_answer.Bench(torch.device("npu", index), lambda: acl.wait_for(drained_stream(index)))
        # A test must neither wait for the user's work nor join a graph that is being captured. Streams come from a
        # shared pool, and few programs draw on the one of high priority.
        self._stream = key_of(npu.Stream(index, priority=-1))

    @contextmanager
    def testing(self, name: str) -> Iterator[known_answer.Bench]:
        try:
            with selected(self._stream), acl.outside_graph_capture():
                yield self._bench
        except BuildError:
            raise
        except RuntimeError as error:  # From ACL or from torch_npu.
            raise BuildError(f"{name} could not be tested on {self._bench.device}: {error}") from error


class CheckedBackend(AscendBackend):
    def __init__(self, runtime: Runtime, examiner: Examiner) -> None:
        super().__init__(runtime)
        self._examiner = examiner

    def build(self, kernel: Kernel) -> AscendProgram:
        with self._examiner.testing(kernel.name) as bench:
            program = super().build(kernel)
            known_answer.check(kernel, program, bench)
        return program


class CheckedCube(CubeBackend):
    def __init__(self, runtime: Runtime, examiner: Examiner) -> None:
        super().__init__(runtime)
        self._examiner = examiner

    def build(self, kernel: MixedKernel) -> MixedProgram:
        with self._examiner.testing(kernel.name) as bench:
            program = super().build(kernel)
            known_answer.check_mixed(kernel, program, bench)
        return program
