"""Prints the Ascend C that npufuse generates for an expression. It needs no NPU.

    python examples/show_ascend_c.py "silu(gate) * up" --dtype bfloat16

Each name is a 64 x 1024 tensor. The expression may use + - * / ** and comparisons, and call the functions of `torch`
and `torch.nn.functional` that npufuse fuses, such as `x * rsqrt(mean(x * x, -1, True) + 1e-6)`.
"""

import argparse
import ast
import collections
import operator
import tempfile
from pathlib import Path
from typing import Any

import torch

import npufuse
from npufuse.lowering import registry

OPERATORS = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.Pow: operator.pow, ast.USub: operator.neg, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Eq: operator.eq, ast.NotEq: operator.ne},
}
FUNCTIONS = {
    name: function
    for name in {name.strip("_") for name in registry.names()}
    if (function := getattr(torch, name, None) or getattr(torch.nn.functional, name, None))
}


def evaluate(node: ast.expr, tensors: dict[str, torch.Tensor]) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name):
            return tensors[name]
        case ast.UnaryOp(op=op, operand=x) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(x, tensors))
        case ast.BinOp(left=a, op=op, right=b) | ast.Compare(left=a, ops=[op], comparators=[b]) if (
            type(op) in OPERATORS
        ):
            return OPERATORS[type(op)](evaluate(a, tensors), evaluate(b, tensors))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in FUNCTIONS:
            return FUNCTIONS[name](*[evaluate(arg, tensors) for arg in args])
    raise ValueError(f"`{ast.unparse(node)}` is not a number, a name, an operator or a plain call of a fused function")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("expression", nargs="?", default="tanh(x * y + 1)")
    parser.add_argument("--dtype", default="float16", choices=("float16", "bfloat16", "float32"), type=str.lower)
    arguments = parser.parse_args()

    tensors = collections.defaultdict(lambda: torch.rand(64, 1024, dtype=getattr(torch, arguments.dtype)))
    with tempfile.TemporaryDirectory() as folder:
        try:
            with npufuse.fusion(backend="ascend-sim", dump_dir=folder) as report:
                result = evaluate(ast.parse(arguments.expression.strip(), mode="eval").body, tensors)
        except (SyntaxError, ValueError, TypeError, RuntimeError, IndexError) as error:
            parser.error(str(error))
        for path in sorted(Path(folder).glob("*.asc")):
            print(path.read_text())
    print(f"/* The result is {getattr(result, 'dtype', 'a number')}.\n{report}\n*/")


if __name__ == "__main__":
    main()
