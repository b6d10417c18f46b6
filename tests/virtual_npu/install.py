"""Installs torch_npu and builds the virtual NPU's libraries in the folder given. `run` calls this."""

import hashlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

from npufuse.backends.ascend.simulator import host

REQUIREMENTS = ("torch-npu==2.13.0", "pyyaml")
SOURCES = Path(__file__).with_name("cann")
RUNTIME_SOURCES = ("control.cpp", "memory.cpp", "streams.cpp", "kernels.cpp")

# torch_npu links to these, and finds what it needs of them in libascendcl.
EMPTY_LIBRARIES = ("hccl", "ge_runner", "graph", "acl_tdt_channel", "acl_op_compiler")
# torch_npu looks these up by name and insists on finding them.
LOOKED_UP = (
    "HcclSetConfig",
    "aclSetCompileopt",
    "aclmdlRIDestroy",
    "aclrtCtxSetSysParamOpt",
    "aclrtDestroyStreamForce",
    "aclrtGetSysParamOpt",
    "aclrtSetDeviceSatMode",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetOpWaitTimeout",
    "aclrtSetStreamAttribute",
    "aclrtSetStreamFailureMode",
    "aclrtSetSysParamOpt",
)
STUB_BODIES = """
void virtualCountOp();
static long succeed() { return 0; }
static long launch() { return virtualCountOp(), 0; }
"""


def install_wheel(site: Path) -> None:
    if not (site / "torch_npu-2.13.0.dist-info").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--no-deps", "--no-compile", "--upgrade", "--target", site, *REQUIREMENTS], check=True)


def runtime_names(wheel: Path) -> set[str]:
    libraries = [wheel / "lib/libtorch_npu.so", wheel / "lib/libtensorpipe.so", *wheel.glob("_C.*.so")]
    listing = subprocess.run(["nm", "-Du", *libraries], check=True, capture_output=True, text=True).stdout
    return {*re.findall(r" U ((?:acl|rt|Msprof)\w+)$", listing, re.MULTILINE), *LOOKED_UP}


def op_names(wheel: Path) -> set[str]:
    """The vendor's ops and their descriptors. With these, torch_npu lays out results just as it does on a device."""
    pattern = rb"acl(?:nn\w+|(?:Create|Destroy)(?:Tensor|Scalar|(?:Int|Float|Bool)Array)(?:List)?)(?=\0)"
    names = {name.decode() for name in re.findall(pattern, (wheel / "lib/libtorch_npu.so").read_bytes())}
    return names | {name + "GetWorkspaceSize" for name in names}


def write_stubs(path: Path, names: set[str]) -> Path:
    """Each name becomes a function that does nothing and succeeds, unless cann/ defines it."""
    bodies = {name: "launch" if re.fullmatch(r"aclnn\w+(?<!GetWorkspaceSize)", name) else "succeed" for name in names}
    aliases = [f'long {name}(void) __attribute__((weak, alias("{bodies[name]}")));\n' for name in sorted(names)]
    path.write_text("".join(['extern "C" {\n', STUB_BODIES, *aliases, "}\n"]))
    return path


def build_libraries(wheel: Path, folder: Path) -> None:
    def link(name: str, *inputs: str | Path) -> None:
        flags = ["-std=c++17", "-shared", "-fPIC", "-I", wheel / "include", "-I", host.INCLUDE, "-L", folder]
        names = [f"-Wl,-soname,lib{name}.so", "-o", folder / f"lib{name}.so"]
        subprocess.run(["c++", *flags, *names, "-Wl,--no-as-needed", *inputs], check=True)

    (folder / "runtime.cpp").write_text("".join(f'#include "{name}"\n' for name in RUNTIME_SOURCES))
    link("ascendcl", "-I", SOURCES, folder / "runtime.cpp", write_stubs(folder / "stubs.cpp", runtime_names(wheel)))
    link("opapi", write_stubs(folder / "ops.cpp", op_names(wheel)), SOURCES / "ops.cpp", "-lascendcl")
    link("acl_rtc", SOURCES / "compiler.cpp", "-lascendcl")
    for name in EMPTY_LIBRARIES:
        link(name, "-lascendcl")


def write_compiler(script: Path) -> None:
    command = shlex.join(["c++", *host.KERNEL_FLAGS, "-shared", "-fPIC", "-I", str(host.INCLUDE)])
    library, content = script.with_name("libsimulator.so"), host.runtime_binary()
    if not library.exists() or library.read_bytes() != content:
        library.unlink(missing_ok=True)  # Another process may have it mapped.
        library.write_bytes(content)
    simulator = shlex.quote(str(library))
    script.write_text(f'#!/bin/sh\nexec {command} "$1.cpp" {simulator} -o "$1.so" 2>"$1.log"\n')
    script.chmod(0o755)


def main(root: Path) -> None:
    folder, stamp = root / "lib64", root / "built"
    for name in ("lib64", "compiler", "opp", "runtime"):  # torch_npu checks that these exist.
        (root / name).mkdir(parents=True, exist_ok=True)
    install_wheel(root / "site")
    inputs = [Path(__file__), host.INCLUDE / "launch.h", *sorted(SOURCES.iterdir())]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        build_libraries(root / "site/torch_npu", folder)
        stamp.write_text(digest)
    write_compiler(folder / "compile")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
