"""Refusing a batch that means something else once it is cut into micro-batches that are computed alone."""

from __future__ import annotations

from meshpass.capture import Batch
from meshpass.errors import BatchError
from meshpass.ir import Program, Value

_REMEDY = "Use accumulate_steps: 1, or give each sample its own rows in every entry, padded and numbered from 0."


def uncuttable(batch: Batch, samples: int, count: int, error: Exception) -> BatchError:
    """The error for a model that runs on the whole batch but not on `samples` of its rows."""
    square = [name for name, tensor in zip(batch.names, batch.tensors, strict=True) if batch.size in tensor.shape[1:]]
    suspect = f" {' and '.join(square)} may span the samples in another dim too." if square else ""
    return BatchError(
        f"accumulate_steps is {count}, so the batch ({batch.describe()}) is cut along dim 0 into micro-batches of "
        f"{samples}, and the model does not run on those.{suspect}\n  {_REMEDY}\n  The failure was {error}"
    )


def refuse_references_across_samples(whole: Program, micro: Program, count: int) -> None:
    """An entry that picks rows by their number in the batch would pick others, or none, in a micro-batch."""
    smaller = {address: op for op, address in micro.addresses().items()}
    for op, address in whole.addresses().items():
        if (twin := smaller.get(address)) is None or (picks := op.record.picks) is None:
            continue
        for (index, size), (_, cut_size) in zip(picks(op), picks(twin), strict=False):
            if size != cut_size and (entry := _entry_behind(whole, index)) is not None:
                raise BatchError(
                    f"accumulate_steps is {count}, so every entry of the batch is cut along dim 0. But {entry} refers "
                    f"to rows of the whole batch, in {op}, and a micro-batch lacks them.\n  {_REMEDY}"
                )


def _entry_behind(program: Program, index: Value) -> str | None:
    entries, unseen, seen = {entry.value for entry in program.inputs}, [index], {index}
    while unseen:
        if (value := unseen.pop()) in entries:
            return value.name
        # Positions refer to the tensor that they were found in, whatever its size.
        if value.producer is not None and not value.producer.record.gives_positions:
            unseen += [operand for operand in value.producer.operands if operand not in seen]
            seen.update(value.producer.operands)
    return None
