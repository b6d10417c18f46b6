"""Index values, indexed loads and the vendor's ops, from a graph to its kernels."""

from dataclasses import replace

import torch
from schedule.graphs import LIMITS, Program

from npufuse.formula import where
from npufuse.ir.prims import F32, I32
from npufuse.lowering.gates import refuse
from npufuse.refusal import Refusal


def prims(work):
    return [instr.prim for instr in work.kernel.body]


def test_an_iota_is_carried_through_a_slice_and_moves_no_bytes():
    p, x = Program(), torch.randn(6, 8)
    lower = p.op(where(p.iota((6, 8), 1) <= p.iota((6, 8), 0), p.input(x), 0))
    (work,), (result,) = p.check(p.op(lower.narrow(0, 2, 3).narrow(1, 1, 5) * 2))
    assert torch.equal(result, x.tril()[2:5, 1:6] * 2)
    assert prims(work).count("iota") == 2
    assert sum(view.traffic for view in work.views) == 2 * 15 * 4


def test_an_embedding_is_a_load_of_the_kernel_that_reads_it():
    p, table, ids = Program(), torch.randn(10, 4), torch.tensor([9, 0, 3])
    rows = p.op(p.gather(p.input(table), {0: p.input(ids).reshape((3, 1))}))
    (work,), (result,) = p.check(p.op(rows + 1))
    assert torch.equal(result, table[ids] + 1)
    assert max(work.geometry.reaches) == 36


def test_a_table_is_neither_filled_nor_overwritten_by_the_kernel_that_takes_from_it():
    p, x, order = Program(), torch.randn(8), torch.randperm(8)
    table = p.op(p.input(x) * 2)
    shuffled = p.op(p.gather(table, {0: p.input(order)}) + table)
    p.write(table, shuffled + 1)
    works, (result, _) = p.check(shuffled, table)
    assert torch.equal(result, (x * 2)[order] + x * 2)
    assert ["take" in prims(work) for work in works] == [False, True, False]


def index_add(out, operands, scalars):
    out.index_add_(0, operands[0], operands[1])


def test_a_vendors_op_updates_its_store_in_the_graphs_order():
    p, x, ids = Program(), torch.randn(3, 4), torch.tensor([2, 2, 0])
    source = p.input(x)
    total = p.op(source * 2)
    p.vendor(index_add, total, [p.input(ids), source, total])
    works, (result,) = p.check(p.op(total + 1))
    assert torch.equal(result, (x * 2).index_add(0, ids, x) + 1)
    assert len(works) == 3


def test_the_gates_know_which_backends_can_index():
    counting, taking = Program(), Program()
    counting.op(counting.iota((4,), 0, I32).to(F32))
    taking.op(taking.gather(taking.random(4), {0: taking.input(torch.tensor([1, 2]))}))
    for program, lacking, why in ((counting, "iota", Refusal.HARDWARE_DTYPE), (taking, "take", Refusal.INDEXED_LOAD)):
        assert refuse(program.nodes, LIMITS) is None
        assert refuse(program.nodes, replace(LIMITS, **{lacking: frozenset()})) is why
