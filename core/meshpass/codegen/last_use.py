"""Which call is the last to need a tensor's memory, whatever the schedule does with the jobs."""

from __future__ import annotations

from collections import defaultdict

from meshpass.codegen.calls import Call, JobOrder, Memory, Var
from meshpass.ir import Phase


class LastUses:
    """The users of each block of memory in a list of calls.

    Attributes:
        makers: the first variable of each block.
    """

    def __init__(self, calls: list[Call], order: JobOrder) -> None:
        self._order = order
        self.readers: dict[Memory, list[Call]] = defaultdict(list)
        for call in calls:
            for var in call.read:
                self.readers[var.memory].append(call)
        self.makers = {var.memory: var for call in reversed(calls) for var in reversed(call.made)}

    def may_take(self, var: Var, call: Call) -> bool:
        """Whether `call` may overwrite or keep `var`: the step made it, and nothing reads it afterwards."""
        first, op, order = self.makers.get(var.memory), call.op, self._order
        maker = first.call.op if first and first.call else None
        if op is None or maker is None or var.memory.borrowed:
            return False
        if order.repeats(op) and maker.phase is not Phase.MICRO:
            return False
        readers = self.readers[var.memory]
        jobs = {other.op.job for other in readers if other.op} - {op.job}
        return readers[-1] is call and all(order.finishes_before(job, op.job, order.repeats(op)) for job in jobs)
