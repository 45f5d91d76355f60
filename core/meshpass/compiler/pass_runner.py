"""Running the plugins' passes, so that a broken program is blamed on the pass that broke it."""

from __future__ import annotations

from dataclasses import replace

from meshpass.compiler.check import check
from meshpass.compiler.complete import complete
from meshpass.compiler.experiment import current_experiment
from meshpass.compiler.history import History
from meshpass.compiler.partition import RankClass, Resharder, partition, program_of
from meshpass.compiler.reshards import insert_reshards
from meshpass.errors import CompileError, PluginError
from meshpass.hooks import Context, Pass, PostPass, PrePass, Strategy, order_passes
from meshpass.hooks.registry import blame
from meshpass.ir import Program, RankProgram, verify
from meshpass.layout import DistAttr

_MOST_MEMBERS = 7


def settle(program: Program, context: Context) -> None:
    """Complete what is new, make mismatches reshards, drop what is unused, and verify."""
    complete(program, context.rules)
    verify(program)
    insert_reshards(program)
    program.remove_dead_ops()
    program.sort_by_phase()


def offered_passes(strategy: Strategy) -> list[tuple[str, Pass]]:
    """The pre and post passes that are on, each with its plugin's name."""
    offered: list[tuple[str, Pass]] = []
    for hook, kind in (("meshpass_pre_passes", PrePass), ("meshpass_post_passes", PostPass)):
        for plugin, one in strategy.collect(hook):
            if not isinstance(one, kind):
                raise PluginError(f"The plugin {plugin!r} returns {one!r} from {hook}, not a {kind.__name__} object.")
            offered.append((plugin, one))
    return offered


class Passes:
    """The passes and reshard functions that a strategy turns on, in order."""

    def __init__(self, context: Context, history: History | None = None) -> None:
        self.context, self.history = context, history or History()
        self._experiment, ordered = current_experiment(), order_passes(offered_passes(context.strategy))
        self._experiment.offered = [(plugin, one.name) for plugin, one in ordered]
        self._ordered = ordered[: self._experiment.passes]
        self.are_all = len(self._ordered) == len(ordered)
        self._resharder = Resharder(context.strategy.collect("meshpass_reshard_functions"))
        self.names = [one.name for _, one in self._ordered]

    def run_pre(self, program: Program, when: str) -> None:
        """Run the pre passes that declare `when`."""
        for plugin, one in self._ordered:
            if isinstance(one, PrePass) and one.when == when:
                with blame(plugin, f"running the pass {one.name!r}"):
                    layouts = _input_layouts(program)
                    one.apply(program, self.context)
                    _require_input_layouts(program, layouts)
                    if when == "step":
                        settle(program, self.context)
                    else:
                        program.remove_dead_ops()
                        verify(program)
                self.history.note(one.name, program, plugin)

    def partition(self, program: Program) -> list[RankClass]:
        """Partition and run the post passes. The ranks' programs are matched after each step."""
        classes = partition(program, self._resharder)
        check(classes)
        self.history.note("partition", classes)
        done: list[PostPass] = []
        for plugin, one in self._ordered:
            if isinstance(one, PostPass):
                with blame(plugin, f"running the pass {one.name!r}"):
                    for rank_class in classes:
                        reads, layouts = rank_class.program.rank_reads, _input_layouts(rank_class.program)
                        one.apply(rank_class.program, self.context)
                        _require_input_layouts(rank_class.program, layouts)
                        verify(rank_class.program)
                        if rank_class.program.rank_reads > reads:
                            self._require_same_for_members(program, rank_class, [*done, one])
                    check(classes)
                self.history.note(one.name, classes, plugin)
                done.append(one)
        if self._experiment.finish is not None:
            self._experiment.finish(program, classes)
        return classes

    def _require_same_for_members(self, program: Program, rank_class: RankClass, passes: list[PostPass]) -> None:
        """The last pass has read the rank, which stands for all of a class. So it is tried on other members too."""
        others = rank_class.ranks[1:]
        context = replace(self.context, notes=[], decisions=dict(self.context.decisions))
        for rank in dict.fromkeys((*others[:: len(others) // _MOST_MEMBERS + 1], *others[-1:])):
            theirs = program_of(program, self._resharder, rank, rank_class.program)
            for one in passes:
                one.apply(theirs, context)
            if _as_text(theirs) != _as_text(rank_class.program):
                raise CompileError(
                    f"it gives ranks {rank_class.ranks[0]} and {rank} different programs, but they share one: "
                    "program.rank stands for a class of ranks. Make what differs a sharded value, in a pre pass."
                )


def _as_text(program: RankProgram) -> tuple[object, ...]:
    initial = [
        None if state.initial is None or state.initial.numel() > 64 else state.initial.tolist()
        for state in program.states.values()
    ]
    return str(program).partition("\n")[2], program.schedule, repr(initial)


def _input_layouts(program: Program) -> dict[str, DistAttr | None]:
    return {entry.value.name: entry.value.dist for entry in program.inputs}


def _require_input_layouts(program: Program, before: dict[str, DistAttr | None]) -> None:
    """The Engine cuts the batch before any program runs, so a pass has no say in that."""
    for name, dist in _input_layouts(program).items():
        if dist != before.get(name, dist):
            raise CompileError(
                f"it has the batch's {name} lie as {dist}, but ranks are given it as {before[name]}. "
                "Leave an input's layout alone, and insert an annotate or a reshard after it."
            )
