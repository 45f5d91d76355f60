"""Choosing the regions, as the tag `recompute.region` on forward ops."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase

from meshpass.plugin import Context, Op, PrePass, Program, StrategyError, suggest
from meshpass_recompute.blocks import Call, call_tree, repeated_blocks

REGION = "recompute.region"


@dataclass(frozen=True)
class MarkRegions(PrePass):
    """Each call of a module that a glob matches is a region. So is each repeated block, if nothing else is."""

    name = "recompute.regions"
    symbolic_sizes = True
    after = ("precision chosen",)
    before = ("regions marked",)

    globs: tuple[str, ...]

    def apply(self, program: Program, context: Context) -> None:
        if not any(state.trainable for state in program.states.values()):
            return
        if self.globs:
            regions = matching_calls(call_tree(program), self.globs)
        elif any(REGION in op.tags for op in program.ops):
            return
        elif not (regions := repeated_blocks(program)):
            raise StrategyError(
                "recompute is on, but the model has no repeated blocks.\n"
                "  Name modules in recompute.modules, or mark them with auto.recompute(module)."
            )
        for number, ops in enumerate(regions):
            for op in ops:
                op.tags[REGION] = f"module {number}"


def matching_calls(root: Call, globs: tuple[str, ...]) -> list[list[Op]]:
    """The ops of each outermost call of a module that a glob matches."""
    paths = list(dict.fromkeys(call.path for call in root.descendants() if call.path))
    chosen: set[str] = set()
    for glob in globs:
        matched = [path for path in paths if fnmatchcase(path, glob)]
        if not matched:
            holds_modules = any(fnmatchcase(path, f"{glob}.*") for path in paths)
            remedy = f"For the modules in it, write '{glob}.*'." if holds_modules else suggest(glob, paths)
            raise StrategyError(f"recompute.modules: {glob!r} matches no module whose work is used.\n  {remedy}")
        chosen.update(matched)

    def outermost(call: Call) -> list[list[Op]]:
        return [call.ops] if call.path in chosen else [ops for child in call.children for ops in outermost(child)]

    return outermost(root)
