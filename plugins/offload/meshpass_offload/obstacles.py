"""Finding what makes it wrong to update any weight before backward is over."""

from __future__ import annotations

from dataclasses import dataclass

from meshpass.plugin import CHECK, Context, Op, PrePass, Program
from meshpass_offload.section import OffloadSection

MAY_BE_EARLY = "offload.may_be_early"


@dataclass(frozen=True)
class FindObstacles(PrePass):
    """Tags the update if there are none, and else notes the reason. One rank's program may not show them all."""

    name = "offload.obstacles"
    symbolic_sizes = True
    when = "step"
    after = ("transfers placed",)

    options: OffloadSection

    def apply(self, program: Program, context: Context) -> None:
        for update in program.find("update"):
            context.note(self._place(context))
            if reason := self._obstacle(program, update, context):
                context.note(f"offload updates after backward, because {reason}")
            else:
                update.tags[MAY_BE_EARLY] = True

    def _place(self, context: Context) -> str:
        on_cpu, folder = context.device.type == "cpu", self.options.optimizer
        if folder == "host" and on_cpu:
            return "offload moves nothing, since a CPU's state is on the host already; a folder would save memory"
        if folder == "host":
            return "offload keeps the optimizer's state and any master weights in pinned host memory"
        if on_cpu:
            return f"offload keeps the optimizer's state and any master weights in {folder}"
        return f"offload keeps the optimizer's state in {folder}, and any master weights in pinned host memory"

    def _obstacle(self, program: Program, update: Op, context: Context) -> str | None:
        obstacles = {
            "offload.overlap is off": not self.options.overlap,
            "the script calls optimizer.step itself": program.find("give", "cotangent"),
            "loss scaling skips the step if any gradient overflows": update["skip"] is not None,
            "clipping needs the norm of all the gradients": update["scale"] is not None,
            "a branch on data, or code that runs eagerly, may still have the step dropped": any(
                name.startswith(CHECK) for name in program.outputs
            ),
            "cuda_graphs replays backward in one piece": context.strategy.cuda_graphs,
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)
