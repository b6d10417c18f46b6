"""What 0.1.0 made public keeps working."""

import inspect
import json
import pickle
from pathlib import Path
from pkgutil import resolve_name

import pytest

import npufuse
from npufuse import Flush, Refusal, Report, cli

NAMES = {
    "npufuse": "Comparison Flush Refusal Report VerificationError __version__ compare flush formula fusion mul_add"
    " pointwise swiglu",
    "npufuse.formula": "Value ceil copysign cos erf erfc exp expm1 floor fma fmod isnan log log1p maximum minimum power"
    " round_even sigmoid sin sqrt tanh trunc where",
    "npufuse.testing": "assert_parity assert_same available_backends",
    "npufuse.api": "Fused Fusion flush fusion",
    "npufuse.report": "Cause Cost Report",
    "npufuse:Refusal": "UNSUPPORTED_OP FUSED_OPTIMIZER TOO_SMALL DISABLED LEVEL NOT_CONTIGUOUS DEVICE CHIP"
    " PRIVATE_FORMAT GRAPH_CAPTURE DTYPE HARDWARE_DTYPE INNER_STRIDE RANK TOO_BIG MATRIX_SHAPE EMPTY SCALAR ARGUMENTS"
    " INTEGER_DIVISION OVERLAP SHARED_MEMORY TENSOR_KIND OTHER_MODE BUILD_FAILED STILL_BUILDING",
    "npufuse:Flush": "BLOCK REQUESTED UNFUSED_OP HOST_READ OPAQUE THREAD SETTING STREAM INDICES QUEUE_FULL MEMORY",
}
VALUED = ["backend", "level", "min_numel", "disable_ops", "only_ops", "dump_dir", "compile"]
SWITCHES = ["verify", "synchronize", "source_lines", "poison", "cube"]


@pytest.mark.parametrize("home", NAMES)
def test_names(home):
    assert [name for name in NAMES[home].split() if not hasattr(resolve_name(home), name)] == []


def test_options_and_flags():
    assert {*VALUED, *SWITCHES} <= set(inspect.signature(npufuse.fusion).parameters)
    flags = [f"--{name}=1" for name in VALUED] + [f"--{name}" for name in SWITCHES]
    parsed = cli._parser().parse_args(["run", *[flag.replace("_", "-") for flag in flags], "train.py"])
    expected = dict.fromkeys(VALUED, "1") | dict.fromkeys(SWITCHES, True)
    assert vars(parsed) == expected | {"command": "run", "script": ["train.py"]}


def test_a_pickle_loads_and_prints():
    """0.1.0 wrote it, with an entry for each reason. Those are pickled by their text, which must therefore stay."""
    comparison = pickle.loads((Path(__file__).parent / "comparison-0.1.0.pickle").read_bytes())
    report = comparison.report
    assert (report.ops_fused, report.launches, report.compile_seconds, report.seconds) == (868, 218, 0.25, 0)
    assert report.fallbacks["aten.op0.default", Refusal.UNSUPPORTED_OP] == 2 and len(report.fallbacks) == 26
    assert report.flushes == {Flush[name]: 1 for name in NAMES["npufuse:Flush"].split()}
    assert "868 ops fused into 218 launches" in str(comparison) and "[train.py:7]" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["flushes"][0] == {
        "op": None,
        "reason": "block",
        "explanation": Flush.BLOCK,
        "line": None,
        "count": 1,
        "seconds": 0.25,
    }
    total = Report()
    total.add(report)
    assert total == report == pickle.loads(pickle.dumps(report))
