"""Leaves every call to PyTorch's own kernel that the scheduler could leave to it, as it does with a lone op."""

import warnings
from contextlib import contextmanager
from unittest.mock import patch

from npufuse.runtime import flush, planning, template
from npufuse.runtime.unfused import unfused_node
from npufuse.schedule import window


def _every_call(steps, graph, costs):
    return {node.call for node in graph.nodes if graph.unfused.get(node.call, node) is not node}


def _place(tensor):
    return tensor.shape, tensor.stride(), tensor.data_ptr(), tensor.untyped_storage().nbytes()


@contextmanager
def left_alone():
    """Yields the ops that ran so, and the faults. A kernel must fill its result where that lies, and say nothing."""
    ran, faults = set(), set()

    def watched(signature):
        if node := unfused_node(signature):
            plain = node.run

            def run(out, operands, numbers):
                before = _place(out)
                with warnings.catch_warnings(record=True, action="always") as said:
                    plain(out, operands, numbers)
                ran.add(signature.op)
                if said or _place(out) != before:
                    faults.add(f"{signature.op}: {said[0].message if said else 'it moved its result'}")

            node.run = run
        return node

    def forget():
        template.info_of.cache_clear()
        flush.plans.clear()

    forget()
    try:
        with (
            patch.object(template, "unfused_node", watched),
            patch.object(planning, "info_of", lambda signature, _: template.info_of(signature, True)),
            patch.object(window, "_slow_calls", _every_call),
        ):
            yield ran, faults
    finally:
        forget()
