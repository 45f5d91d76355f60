"""The Python state that a step reads and writes.

While the model runs under capture, a trace function notes which code runs, and `bytecode` says which names that code
mentions. `walk` follows those names from the model, the loss and the code's globals. What it finds is what the
program has baked in, and `Guards` compare it before each step. `writes` repeats what forward assigned.

TorchDynamo's guards come only from its own trace of the bytecode, so they cannot be had for a non-strict export.
"""

from meshpass.capture.guards.assumptions import Assumptions
from meshpass.capture.guards.guards import Guards
from meshpass.capture.guards.observer import NOTHING_OPENED, DrawsError, Observer, Opened, StandInError
from meshpass.capture.guards.rehearsal import Rehearsal

__all__ = ["NOTHING_OPENED", "Assumptions", "DrawsError", "Guards", "Observer", "Opened", "Rehearsal", "StandInError"]
