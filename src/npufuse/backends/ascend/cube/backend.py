"""The mixed kernels as the flush sees them."""

from collections.abc import Sequence

from npufuse.backends.ascend.backend import Runtime
from npufuse.backends.ascend.cube import program as cube
from npufuse.ir.kernel import Kernel
from npufuse.ir.stage import Product
from npufuse.ir.view import View


class CubeBackend:
    source_suffix = ".asc"

    def __init__(self, runtime: Runtime) -> None:
        self.name, self.runtime = runtime.name, runtime

    def pair(
        self, product: Product, kernel: Kernel, views: Sequence[View], scalars: Sequence[int], keep: bool
    ) -> cube.MixedCall | None:
        return cube.pair(product, kernel, tuple(views), tuple(scalars), keep_product=keep)

    def render(self, kernel: cube.MixedKernel) -> str:
        return cube.render(kernel)

    def build(self, kernel: cube.MixedKernel) -> cube.MixedProgram:
        return cube.MixedProgram(kernel, self.runtime)
