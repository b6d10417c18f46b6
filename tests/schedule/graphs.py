"""Graphs written by hand, and two ways to run them on tensors: node by node, and as scheduled."""

import torch

from npufuse.backends.cpu.backend import CpuBackend
from npufuse.backends.interpreter import TORCH_DTYPES, evaluate, interpret, store
from npufuse.ir.axes import reduced_axes
from npufuse.ir.conventions import Conventions
from npufuse.ir.prims import EVERY_DTYPE, F32
from npufuse.ir.stage import Graph, Stage
from npufuse.ir.trace import Trace
from npufuse.ir.verify import verify_use
from npufuse.ir.view import IOTA
from npufuse.runtime.gemm import multiply
from npufuse.schedule import KernelCall, Target, schedule

LIMITS = CpuBackend.limits


class Program(Trace):
    def __init__(self):
        super().__init__(EVERY_DTYPE, CpuBackend.costs, Conventions())
        self.inputs = {}

    def input(self, tensor):
        dtype = next(ours for ours, theirs in TORCH_DTYPES.items() if theirs is tensor.dtype)
        array = self.array(tensor.shape, dtype)
        self.inputs[array.view.buffer] = tensor.contiguous()
        return array

    def random(self, *shape):
        return self.input(torch.randn(shape))

    def op(self, value, dtype=F32):
        return self.result(value, dtype)

    def graph(self, *results):
        live = {*self.inputs, *(result.view.buffer for result in results)}
        fresh = {a.view.buffer: a.view.end for a in self.arrays if a.view.buffer not in self.inputs}
        for call, node in enumerate(self.nodes):
            node.call = call
        return Graph(list(self.nodes), live, fresh, ["op"] * len(self.nodes), {})

    def run(self, works, graph, results):
        memory = {buffer: torch.full((nbytes,), 255, dtype=torch.uint8) for buffer, nbytes in graph.fresh.items()}
        memory |= {buffer: tensor.clone().view(-1).view(torch.uint8) for buffer, tensor in self.inputs.items()}

        def tensor(view):
            dtype = TORCH_DTYPES[view.dtype]
            flat = torch.arange(view.end, dtype=dtype) if view.buffer == IOTA else memory[view.buffer].view(dtype)
            return flat.as_strided(view.shape, view.strides, view.offset // view.dtype.size)

        for work in works:
            scalars = [self.scalars[slot] for slot in work.scalars]
            if isinstance(work, KernelCall):
                verify_use(work.kernel, work.views)
                interpret(work.kernel, list(map(tensor, work.views)), scalars)
                continue
            target, *loads = map(tensor, (work.store, *work.loads))
            if isinstance(work, Stage):
                store(target, evaluate(work.body, reduced_axes(work), [*loads, target], scalars)[-1])
            else:
                (work.run or multiply)(target, loads, scalars)
        return [tensor(result.view) for result in results]

    def check(self, *results, limits=LIMITS):
        """The scheduled work and its results, which are those of the nodes run one by one."""
        graph = self.graph(*results)
        expected = self.run(graph.nodes, graph, results)
        self.schedule = schedule(graph, Target(limits, CpuBackend.costs))
        works = [work for step in self.schedule.steps for work in step.parts]
        actual = self.run(works, graph, results)
        torch.testing.assert_close(actual, expected)
        return works, actual
