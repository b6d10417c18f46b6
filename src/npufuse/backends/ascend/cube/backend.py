"""The cube kernels as the flush sees them."""

from npufuse.backends.ascend.backend import Runtime
from npufuse.backends.ascend.cube import program as cube
from npufuse.backends.ascend.cube.limits import LIMITS
from npufuse.ir.cube import CubeKernel


class CubeBackend:
    source_suffix = ".asc"
    limits = LIMITS

    def __init__(self, runtime: Runtime) -> None:
        self.name, self.runtime = runtime.name, runtime

    def render(self, kernel: CubeKernel) -> str:
        return cube.render(kernel)

    def build(self, kernel: CubeKernel) -> cube.CubeProgram:
        return cube.CubeProgram(kernel, self.runtime)
