"""The contract between the flush and a backend."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from npufuse.ir.conventions import Conventions
from npufuse.ir.costs import Costs
from npufuse.ir.cube import CubeGeometry, CubeKernel, CubeLimits
from npufuse.ir.kernel import Geometry, Kernel, Limits
from npufuse.ir.view import Shape
from npufuse.refusal import Refusal

if TYPE_CHECKING:
    import torch

# Takes the address of each operand's first element and the value of each launch scalar, runs the kernel, and returns
# how many launches that took.
Launch = Callable[[Sequence[int], Sequence[float]], int]


class BuildError(RuntimeError):
    """A kernel cannot be had. The message names the cause, and the flush runs the recorded calls eagerly."""


class ShortageError(BuildError):
    """Memory or processes ran short during a build, which may well succeed later."""


class LoadedKernel(Protocol):
    """A kernel that is built and loaded."""

    @property
    def compiled(self) -> bool:
        """False if the binary came from the disk cache."""

    def bind(self, geometry: Geometry) -> Launch:
        """Does all the work that depends on sizes and strides, once per plan."""

    def bind_jobs(self, geometries: Sequence[Geometry]) -> Launch:
        """As `bind`, for 2 to `Limits.max_jobs` uses, none of which touches what another stores.

        The launch takes the jobs' addresses one job after another, and their scalars likewise. A kernel that reduces
        is given several jobs only under `Limits.reducing_jobs`.
        """


class Backend(Protocol):
    name: str
    source_suffix: str  # Of a file that holds a kernel's source.
    limits: Limits
    costs: Costs
    min_numel: int  # The default size below which an op is left to PyTorch.

    def render(self, kernel: Kernel) -> str:
        """The kernel's source text."""

    def build(self, kernel: Kernel) -> LoadedKernel:
        """Compiles the kernel or finds it on disk, or raises `BuildError`. Several threads may call this at once."""


class LoadedCubeKernel(Protocol):
    @property
    def compiled(self) -> bool: ...

    def bind(self, geometry: CubeGeometry) -> Launch: ...


class Cube(Protocol):
    """Runs a matrix product and the pointwise kernel after it as one launch."""

    name: str
    source_suffix: str
    limits: CubeLimits

    def render(self, kernel: CubeKernel) -> str: ...

    def build(self, kernel: CubeKernel) -> LoadedCubeKernel: ...


class Driver(Protocol):
    """The module that serves one type of accelerator."""

    ALIASING_OPS: frozenset[str]  # The names of its ops that point one argument's storage into another's memory.

    def open_device(self, index: int) -> "Device":
        """Raises `Refused` if that device cannot run kernels."""

    def flush_points(self) -> list[tuple[object, str]]:
        """The (owner, attribute) pairs of the functions that must not run while calls are pending."""

    def is_capturing(self) -> bool:
        """Whether this thread's work is being recorded into a graph. It opens no device."""


class Device(Protocol):
    """Where tensors live, with the backend that runs kernels there."""

    backend: Backend
    conventions: Conventions  # What eager's ops do on this device.
    has_streams: bool  # A device without them also refuses nothing, so capture skips those two calls for it.

    @property
    def cube(self) -> Cube | None:
        """Read only for `cube=True`, since a device that cannot follow that option warns here."""

    def allocator(self, shape: Shape, strides: Shape, dtype: "torch.dtype") -> Callable[[], "torch.Tensor"]:
        """A function that makes such a tensor, unfilled. It is called for every result, so it must be quick."""

    def prepare_write(self, storage: "torch.UntypedStorage", nbytes: int) -> None:
        """Told of a new storage before its first write. It may give it other memory, so its address is read after."""

    def draw_mask(self, mask: "torch.Tensor", p: float, generator: "torch.Generator | None" = None) -> bool:
        """Does `mask.bernoulli_(p)` for a dense bool tensor with nothing pending, or returns False and does nothing."""

    def refuse(self, tensors: Sequence["torch.Tensor"]) -> Refusal | None:
        """Asked at every call, for what a signature cannot hold: a tensor's format, or a graph being captured."""

    def is_capturing(self) -> bool:
        """Whether the current stream's work is being recorded into a graph, during which nothing may wait for it."""

    def current_stream(self) -> Hashable:
        """Identifies this thread's current stream, without waiting for anything."""

    def using(self, stream: Hashable) -> AbstractContextManager[object]:
        """Makes this device and that stream current. A flush allocates, multiplies and launches inside it."""

    def synchronize(self) -> None: ...
