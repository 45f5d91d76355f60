"""The ways in which models write a layer of experts. Each becomes `routed_product` ops, which treat tokens alone."""

from meshpass.capture.experts.batched import route_batched_products
from meshpass.capture.experts.looped import route_loops
from meshpass.capture.experts.unsort import undo_sorts
from meshpass.capture.recording import Recording
from meshpass.ir import Program


def route_experts(program: Program, recording: Recording) -> None:
    """Rewrite the sorted, the batched and the looped form."""
    undo_sorts(program)
    route_batched_products(program)
    route_loops(program, recording)
