"""Which updates of state are in place, and which keep their copy."""

import torch

import tritonexec as tx
from tests.compiler.fusion.support import fused_graph
from tritonexec.plan import Role


def writes_of(step):
    """What each kernel writes, where `step(g, state, x)` gives the state's new value and the output."""
    g = tx.GraphBuilder()
    state = g.state("state", torch.zeros(300, 300))
    new, output = step(g, state, g.input("x", (300, 300)))
    g.update(state, new)
    return [{each.role for each in task.writes} - {Role.FAULT} for task in fused_graph(g.build(output)).tasks]


def test_an_elementwise_update_is_in_place():
    assert writes_of(lambda g, state, x: (state + x, x * 2)) == [{Role.STATE, Role.OUTPUT}]


def test_an_update_that_reads_other_elements_goes_through_a_temporary():
    assert writes_of(lambda g, state, x: (state.t() + x, x * 2)) == [{Role.ARENA, Role.OUTPUT}, {Role.STATE}]


def test_an_update_waits_for_a_later_reader_of_the_old_value():
    def step(g, state, x):
        return state + x, (state + x) @ state

    assert writes_of(step) == [{Role.ARENA}, {Role.OUTPUT}, {Role.STATE}]


def test_a_scatter_loses_the_copies_before_and_after_it():
    def step(g, state, x):
        new = state.index_copy(0, g.input("row", (1,), torch.int64), x[:1])
        return new, new.sum(1)

    assert writes_of(step) == [{Role.STATE}, {Role.OUTPUT}]
