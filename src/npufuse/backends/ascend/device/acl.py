"""CANN's C interface through ctypes: the runtime compiler, the loader and the launcher."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

RUNTIME_LIBRARY = "libascendcl.so"
COMPILER_LIBRARY = "libacl_rtc.so"

ACL_DEV_ATTR_VECTOR_CORE_NUM = 201
ACL_ERROR_RT_MEMORY_ALLOCATION = 207001
ACL_MODEL_RI_CAPTURE_MODE_RELAXED = 2
ACL_RT_BINARY_LOAD_OPT_MAGIC = 2
ACL_RT_BINARY_MAGIC_ELF_AICORE = 0x43554245
ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE = 0x41415246


class LoadOption(ctypes.Structure):
    _fields_ = (("type", c_int), ("value", c_uint32 * 4))


class LoadOptions(ctypes.Structure):
    _fields_ = (("options", POINTER(LoadOption)), ("numOpt", c_size_t))


# The parameters of each function. All of these return an error code.
RUNTIME_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "aclrtGetDeviceInfo": (c_uint32, c_int, POINTER(c_int64)),
    "aclrtBinaryLoadFromData": (c_void_p, c_size_t, POINTER(LoadOptions), POINTER(c_void_p)),
    "aclrtBinaryGetFunction": (c_void_p, c_char_p, POINTER(c_void_p)),
    # The other launch calls take their arguments in device memory, or need CANN 9.1.
    "aclrtLaunchKernelWithHostArgs": (c_void_p, c_uint32, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t),
    "aclrtBinaryUnLoad": (c_void_p,),
    "aclmdlRICaptureGetInfo": (c_void_p, POINTER(c_int), POINTER(c_void_p)),
    "aclrtStreamQuery": (c_void_p, POINTER(c_int)),
    "aclrtSynchronizeStream": (c_void_p,),
    "aclmdlRICaptureThreadExchangeMode": (POINTER(c_int),),
}
COMPILER_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "aclrtcCreateProg": (POINTER(c_void_p), c_char_p, c_char_p, c_int, c_void_p, c_void_p),
    "aclrtcCompileProg": (c_void_p, c_int, POINTER(c_char_p)),
    "aclrtcGetBinDataSize": (c_void_p, POINTER(c_size_t)),
    "aclrtcGetBinData": (c_void_p, c_char_p),
    "aclrtcGetCompileLogSize": (c_void_p, POINTER(c_size_t)),
    "aclrtcGetCompileLog": (c_void_p, c_char_p),
    "aclrtcDestroyProg": (POINTER(c_void_p),),
}


class AclError(RuntimeError):
    """A call into CANN failed. The message has the call, its code and CANN's own words."""


class AclMemoryError(AclError):
    """The device has no room."""


@functools.cache
def runtime() -> ctypes.CDLL:
    library = _open(RUNTIME_LIBRARY, RUNTIME_FUNCTIONS)
    library.aclGetRecentErrMsg.restype = library.aclrtGetSocName.restype = c_char_p
    return library


@functools.cache
def compiler() -> ctypes.CDLL:
    return _open(COMPILER_LIBRARY, COMPILER_FUNCTIONS)


def chip_name() -> str:
    name: bytes | None = runtime().aclrtGetSocName()
    if not name:
        raise AclError(f"aclrtGetSocName found no chip{_recent_message()}")
    return name.decode(errors="replace")


def vector_cores(device: int) -> int:
    count = c_int64()
    runtime().aclrtGetDeviceInfo(device, ACL_DEV_ATTR_VECTOR_CORE_NUM, byref(count))
    return count.value


def compile_source(source: str, options: Sequence[str]) -> bytes:
    """The device binary for Ascend C `source`. The vendor does not say that this is thread safe."""
    library, program = compiler(), c_void_p()
    text, words = source.encode(), (c_char_p * len(options))(*(option.encode() for option in options))
    library.aclrtcCreateProg(byref(program), text, b"kernel.asc", 0, None, None)
    try:
        try:
            library.aclrtcCompileProg(program, len(words), words)
        except AclError as error:
            log = _read(program, library.aclrtcGetCompileLogSize, library.aclrtcGetCompileLog)
            raise AclError("\n".join((str(error), log.decode(errors="replace"))).rstrip("\0\n")) from None
        return _read(program, library.aclrtcGetBinDataSize, library.aclrtcGetBinData)
    finally:
        library.aclrtcDestroyProg(byref(program))


class LoadedImage:
    """A kernel, loaded on the device that is current. Keep it until it is unloaded: CANN holds a pointer to its bytes.

    The loader also writes that device's addresses into the image, among them the one that cross-core flags go through.
    So each load has a copy of its own, and a mixed kernel needs no hidden argument.
    """

    def __init__(self, image: bytes, name: str, magic: int) -> None:
        self._image = ctypes.create_string_buffer(image, len(image))
        self.function, self._binary = c_void_p(), c_void_p()
        options = LoadOptions(ctypes.pointer(LoadOption(ACL_RT_BINARY_LOAD_OPT_MAGIC, (magic,))), 1)
        runtime().aclrtBinaryLoadFromData(self._image, len(image), byref(options), byref(self._binary))
        try:
            runtime().aclrtBinaryGetFunction(self._binary, name.encode(), byref(self.function))
        except AclError:
            self.unload()
            raise

    def unload(self) -> None:
        runtime().aclrtBinaryUnLoad(self._binary)


def wait_for(stream: int) -> None:
    runtime().aclrtSynchronizeStream(stream)


@contextmanager
def outside_graph_capture() -> Iterator[None]:
    """Lets this thread copy and wait without spoiling a graph that another thread is capturing."""
    mode = c_int(ACL_MODEL_RI_CAPTURE_MODE_RELAXED)
    runtime().aclmdlRICaptureThreadExchangeMode(byref(mode))
    try:
        yield
    finally:
        runtime().aclmdlRICaptureThreadExchangeMode(byref(mode))


def _open(name: str, functions: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    """The library is found as torch_npu finds CANN, on the path that CANN's set_env.sh sets."""
    try:
        library = ctypes.CDLL(name)
        for symbol, parameters in functions.items():
            function = getattr(library, symbol)
            function.argtypes, function.errcheck = parameters, _check
    except (OSError, AttributeError) as error:
        raise AclError(str(error)) from error
    return library


def _check(code: int, function: Any, arguments: object) -> int:
    if code:
        kind = AclMemoryError if code == ACL_ERROR_RT_MEMORY_ALLOCATION else AclError
        raise kind(f"{function.__name__} failed with code {code}{_recent_message()}")
    return code


def _recent_message() -> str:
    message: bytes | None = runtime().aclGetRecentErrMsg()
    return f": {message.decode(errors='replace').strip()}" if message else ""


def _read(program: c_void_p, get_size: Callable[..., int], get_bytes: Callable[..., int]) -> bytes:
    size = c_size_t()
    get_size(program, byref(size))
    buffer = ctypes.create_string_buffer(size.value + 1)  # A log's size may leave out its terminator.
    get_bytes(program, buffer)
    return buffer.raw[: size.value]
