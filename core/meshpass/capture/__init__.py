"""From a torch model and a batch to a forward program."""

from meshpass.capture.annotations import current_mesh, fetch, per_sample, recompute, reshard, shard_op, shard_tensor
from meshpass.capture.batch import Batch
from meshpass.capture.captured_module import CapturedModule, Task
from meshpass.capture.capturer import Capture, Captured, Capturer, capture

__all__ = [
    "Batch",
    "Capture",
    "Captured",
    "CapturedModule",
    "Capturer",
    "Task",
    "capture",
    "current_mesh",
    "fetch",
    "per_sample",
    "recompute",
    "reshard",
    "shard_op",
    "shard_tensor",
]
