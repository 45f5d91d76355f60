"""The program: flat SSA with dist attributes, and its builder, printer and verifier."""

from meshpass.ir.builder import Builder, Cloner
from meshpass.ir.kinds import AFTER_UPDATE, COLLECTIVES, COMMUNICATION, POINT_TO_POINT
from meshpass.ir.op import Op, OpDist, Origin, Phase, Role, Value, map_values
from meshpass.ir.program import Exchange, Input, Job, Program, RankProgram, State
from meshpass.ir.record import OpRecord, OpTable
from meshpass.ir.verifier import verify

__all__ = [
    "AFTER_UPDATE",
    "COLLECTIVES",
    "COMMUNICATION",
    "POINT_TO_POINT",
    "Builder",
    "Cloner",
    "Exchange",
    "Input",
    "Job",
    "Op",
    "OpDist",
    "OpRecord",
    "OpTable",
    "Origin",
    "Phase",
    "Program",
    "RankProgram",
    "Role",
    "State",
    "Value",
    "map_values",
    "verify",
]
