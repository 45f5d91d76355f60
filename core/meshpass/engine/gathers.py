"""Finding where a program gathers the samples of all ranks, and what that costs."""

from __future__ import annotations

import math
from collections.abc import Callable

from meshpass.compiler import Compiled
from meshpass.compiler.micro_batches import JOINS_ROWS
from meshpass.ir import Op, Program, Role, Value
from meshpass.layout import Replicate, Shard, largest_shard, typical

_FLOPS_PER_BYTE = 16
"""About how much arithmetic takes as long as moving a byte. Only ratios of times are reported."""


def gathering_ops(program: Program) -> list[Op]:
    """The forward ops for which each rank is sent the samples of the others."""
    from_batch = program.downstream([entry.value for entry in program.inputs])
    found: dict[Op, None] = {}
    for op in program.find("reshard"):
        if op.role is Role.FORWARD and (source := op["value"]) in from_batch:
            cut = [axis for axis in program.data_axes if isinstance(source.layout[axis], Shard)]
            if op.layout.mesh.shape == source.layout.mesh.shape and any(
                op.result.layout[a] == Replicate() for a in cut
            ):
                found |= dict.fromkeys(_users(op.result))
    return list(found)


def _users(value: Value) -> list[Op]:
    """What is reported or asked to be replicated is no surprise."""
    users = [user for user in value.users if user.role is Role.FORWARD and JOINS_ROWS not in user.tags]
    further = [op for user in users if user.kind == "reshard" for op in _users(user.result)]
    return further + [user for user in users if user.kind not in ("reshard", "output", "annotate", "to_local")]


def warnings_of(compiled: Compiled) -> dict[str, str]:
    """What to tell the user of a step, by topic. All ops that gather share one message."""
    texts, first = {text: text for text in compiled.warnings}, compiled.segments[0]
    if compiled.alone is not None:
        texts["alone"] = (
            f"The ranks' shares differ in shape, and nothing shows how {compiled.alone} adds up over them. So it sees "
            "only its rank's share, as under DDP.\n  For the whole batch's result, pad the shares alike."
        )
    if typical(first.samples) > 1 and (gathers := _gathering_warning(first.program)):
        # What keeps micro-batches from adding up is most often the same op.
        topic = next((text for text in texts if text.startswith(f"{compiled.mixing_op} mixes the samples")), "gathers")
        texts[topic] = "\n".join(filter(None, [texts.get(topic), gathers]))
    return texts


def _gathering_warning(program: Program) -> str | None:
    if not (gathering := gathering_ops(program)):
        return None
    after = program.downstream([value for op in gathering for value in op.results])
    ops = [op for op in program.ops if op.role is Role.FORWARD and op.results and op.kind != "reshard"]
    on_all = [op for op in ops if op.results[0] in after and not set(program.data_axes) & set(op.layout.split_axes)]

    def share(measure: Callable[[Op], float]) -> str:
        copies = sum(_bytes(v) for op in gathering for v in op.operands if v.producer and v.producer.kind == "reshard")
        part = (copies + sum(map(measure, on_all))) / (copies + sum(map(measure, ops)) or 1)
        return f"about {part:.0%}" if part >= 0.01 else "under 1%"

    first = max(gathering, key=_work)
    more = f" and {len(gathering) - 1} more ops need" if len(gathering) > 1 else " needs"
    remedy = "That is exact, but it grows with the number of ranks. `plan.gathering` lists such ops."
    if islands := [op["call"].body for op in gathering if op.kind == "island"]:
        first = next(op for op in gathering if op.kind == "island")
        remedy = f"It runs eagerly because it {islands[0].why}.\n  {islands[0].remedy}"
    name = first if str(first.origin) else f"{first} {first.site}".strip()
    return (
        f"{name}{more} the samples of all ranks, so every rank computes on the whole batch there: "
        f"{share(_work)} of a step's time, and {share(_held)} of its activations' memory.\n  {remedy}"
    )


def _bytes(value: Value) -> float:
    return largest_shard(value.shape, value.layout) * (value.dtype.itemsize if value.dtype else 0)


def _work(op: Op) -> float:
    ranks = math.prod(map(op.layout.mesh.size, op.layout.split_axes))
    moved = 0 if op.record.is_view else sum(map(_bytes, (*op.operands, *op.results)))
    flops = op.flops
    if op.kind == "island":  # Nothing shows its arithmetic. Each weight is taken to meet each row once.
        count = len(op["call"].body.tensor_names)
        arguments, weights = op.operands[: len(op.operands) - count], op.operands[len(op.operands) - count :]
        rows = max((typical(math.prod(value.shape[:-1])) for value in arguments), default=1)
        flops = 2.0 * rows * sum(value.numel for value in weights)
    return moved + flops / ranks / _FLOPS_PER_BYTE


def _held(op: Op) -> float:
    return 0 if op.record.is_view else sum(map(_bytes, op.results))
