"""Our ctypes declarations against the vendor's header, which the torch_npu wheel carries."""

import ctypes
import subprocess
from pathlib import Path

import torch_npu

from npufuse.backends.ascend.device import acl

STRUCTURES = {
    acl.LoadOption: "aclrtBinaryLoadOption",
    acl.LoadOptions: "aclrtBinaryLoadOptions",
}
PRELUDE = """
#include <cstddef>
#include <tuple>
#include <type_traits>
#include "acl/acl.h"
template <class... Parameters> std::tuple<Parameters...> parameters(aclError (*)(Parameters...));
#define PARAMETERS(function) decltype(parameters(function))
#define PARAMETER(function, index) std::tuple_element_t<index, PARAMETERS(function)>
"""


def complaints(*claims):
    source = PRELUDE + "".join(f"static_assert({claim});\n" for claim in claims)
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", Path(torch_npu.__file__).with_name("include"), "-xc++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def layout_claims():
    for structure, name in STRUCTURES.items():
        yield f"sizeof({name}) == {ctypes.sizeof(structure)}"
        for field, kind in structure._fields_:
            yield f"offsetof({name}, {field}) == {getattr(structure, field).offset}"
            yield f"sizeof({name}::{field}) == {ctypes.sizeof(kind)}"
    yield "offsetof(aclrtBinaryLoadOptionValue, magic) == 0"
    # What native/task_queue.h takes for granted.
    yield "sizeof(aclrtPlaceHolderInfo) == 8 && offsetof(aclrtPlaceHolderInfo, dataOffset) == 4"
    yield "ACL_STREAM_STATUS_COMPLETE == 0 && ACL_MODEL_RI_CAPTURE_STATUS_NONE == 0"


def signature_claims():
    for function, kinds in acl.RUNTIME_FUNCTIONS.items():
        yield f"std::tuple_size_v<PARAMETERS({function})> == {len(kinds)}"
        for index, kind in enumerate(kinds):
            parameter, is_typed_pointer = f"PARAMETER({function}, {index})", hasattr(kind, "contents")
            is_pointer = is_typed_pointer or kind in (ctypes.c_void_p, ctypes.c_char_p)
            yield f"sizeof({parameter}) == {ctypes.sizeof(kind)} && std::is_pointer_v<{parameter}> == {int(is_pointer)}"
            if is_typed_pointer:
                yield f"sizeof(std::remove_pointer_t<{parameter}>) == {ctypes.sizeof(kind._type_)}"


def test_constants_layouts_and_signatures_match():
    constants = [f"{name} == {value}" for name, value in vars(acl).items() if name.startswith("ACL_")]
    assert len(constants) == 6
    assert complaints(*constants, *layout_claims(), *signature_claims()) == ""


def test_a_false_claim_is_noticed():
    assert "static" in complaints("sizeof(aclrtBinaryLoadOption) == 24")
