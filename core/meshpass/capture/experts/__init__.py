"""The ways in which models write a layer of experts. Each becomes `routed_product` ops, which treat tokens alone."""

from collections.abc import Mapping

from meshpass.capture.experts.batched import route_batched_products
from meshpass.capture.experts.dense import route_dense_layers
from meshpass.capture.experts.looped import route_loops
from meshpass.capture.experts.split import route_splits
from meshpass.capture.experts.unsort import undo_sorts
from meshpass.capture.recording import Recording
from meshpass.ir import Program, Value


def route_experts(program: Program, recording: Recording, numbers: Mapping[str, Value]) -> None:
    """Rewrite each form. `numbers` has the tensor that `item` took each of its symbols from."""
    route_splits(program, numbers)
    undo_sorts(program)
    route_dense_layers(program)
    route_batched_products(program)
    route_loops(program, recording)
