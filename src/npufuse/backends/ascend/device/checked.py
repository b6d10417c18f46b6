"""Backends that hand out only kernels that have given the host's answers on their device."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch_npu import npu

from npufuse.backends.ascend.backend import AscendBackend, AscendProgram, Runtime
from npufuse.backends.ascend.cube.backend import CubeBackend
from npufuse.backends.ascend.cube.program import MixedKernel, MixedProgram
from npufuse.backends.ascend.device import acl, known_answer
from npufuse.backends.ascend.device.torch_npu_private import drained_stream, key_of, selected
from npufuse.backends.base import BuildError
from npufuse.ir.kernel import Kernel

K = TypeVar("K", Kernel, MixedKernel)
P = TypeVar("P")


class Examiner:
    """Builds and tests kernels on the calling thread, apart from the user's work."""

    def __init__(self, index: int) -> None:
        self._bench = known_answer.Bench(torch.device("npu", index), lambda: acl.wait_for(drained_stream(index)))
        # A test must neither wait for the user's work nor join a graph that is being captured. Streams come from a
        # shared pool, and few programs draw on the one of high priority.
        self._stream = key_of(npu.Stream(index, priority=-1))

    def admit(self, kernel: K, build: Callable[[K], P], check: Callable[[K, P, known_answer.Bench], None]) -> P:
        try:
            with selected(self._stream), acl.outside_graph_capture():
                program = build(kernel)
                check(kernel, program, self._bench)
                return program
        except BuildError:
            raise
        except RuntimeError as error:  # From ACL or from torch_npu.
            raise BuildError(f"{kernel.name} could not be tested on {self._bench.device}: {error}") from error


class CheckedBackend(AscendBackend):
    def __init__(self, runtime: Runtime, examiner: Examiner) -> None:
        super().__init__(runtime)
        self._examiner = examiner

    def build(self, kernel: Kernel) -> AscendProgram:
        return self._examiner.admit(kernel, super().build, known_answer.check)


class CheckedCube(CubeBackend):
    def __init__(self, runtime: Runtime, examiner: Examiner) -> None:
        super().__init__(runtime)
        self._examiner = examiner

    def build(self, kernel: MixedKernel) -> MixedProgram:
        return self._examiner.admit(kernel, super().build, known_answer.check_mixed)
