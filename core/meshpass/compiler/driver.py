"""The way of one step through the compiler."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from meshpass.capture import Batch, Capture, Captured, Capturer, Task
from meshpass.capture.called_module import CALLEE
from meshpass.capture.captured_module import OutputForm
from meshpass.compiler.annotate import apply_annotations, check_meshes
from meshpass.compiler.batch_form import BatchForm
from meshpass.compiler.complete import complete
from meshpass.compiler.cutting import refuse_references_across_samples, uncuttable
from meshpass.compiler.derive_rules import follow_samples_through
from meshpass.compiler.differentiate import differentiate
from meshpass.compiler.exact_random import make_draws_exact
from meshpass.compiler.garbage import collector_paused
from meshpass.compiler.grouped_heads import group_repeated_heads
from meshpass.compiler.history import History
from meshpass.compiler.lending import (
    Caller,
    Lent,
    add_any_loss,
    can_pause,
    leave_update_to_caller,
    lend_outputs,
    put_off_refreshing,
)
from meshpass.compiler.loss_terms import report_loss_count, report_loss_terms
from meshpass.compiler.memory_format import keep_channels_last
from meshpass.compiler.micro_batches import ExactSplit, as_averaged, as_one_micro_batch, check_early
from meshpass.compiler.partition import RankClass
from meshpass.compiler.pass_runner import Passes, settle
from meshpass.compiler.sample_flow import SampleFlow
from meshpass.compiler.sample_order import takes_any_order
from meshpass.compiler.shares import compute_shares_apart, require_alike_across_shares
from meshpass.compiler.update import append_update, expand_grad_norm
from meshpass.errors import CaptureError, CompileError, StrategyError
from meshpass.hooks import BATCH_AXIS, Context, Strategy, data_axes_of, records_of
from meshpass.ir import Op, OpDist, Program, RankProgram, Value, verify
from meshpass.layout import DistAttr, ProcessMesh, Shape, Shard, typical
from meshpass.ops import RuleTable

_HAS_TRAINED = "core.has_trained"


@dataclass(frozen=True)
class Request:
    """What to compile. Only the shapes and constants of `batch` count.

    Attributes:
        shapes: those of the batch, with a symbolic size for each dim that may be another in later steps.
        fewest: if the batch is a rank's own share, to be computed at its own size: the samples of the smallest share.
        averages: the shares' results are simply averaged.
        caller: if the loss is the caller's eager code, what that does with the share's outputs.
    """

    capturer: Capturer
    batch: Batch
    task: Task
    trainable: Collection[str]
    strategy: Strategy
    mesh: ProcessMesh
    device: torch.device
    needs_whole_update: bool = False
    decisions: Mapping[str, Any] = field(default_factory=dict)
    record_passes: bool = False
    shapes: Sequence[Shape] | None = None
    fewest: int | None = None
    averages: bool = False
    caller: Caller | None = None
    whole_parameters: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Segment:
    """The programs for a run of equal micro-batches. A step has two if its last one is short."""

    program: Program
    classes: list[RankClass]
    samples: int

    def rank_program(self, rank: int) -> RankProgram:
        """The program that `rank` runs."""
        return next(one.program for one in self.classes if rank in one.ranks)


@dataclass
class Compiled:
    """A checked step. Only the last segment runs its `AFTER` phase, on the sums of all of them.

    Attributes:
        form: the batches that it takes.
        alone: the op for whose sake each rank's share is computed alone, if the shares differ in shape.
        lent: the outputs, if the request had a caller.
        static: compiles the same step for the batch at hand, without symbolic sizes.
        mixing_op: the op for whose sake micro-batches are averaged rather than summed exactly.
        without_rule: the ops that run on full operands for want of a rule.
        captures: what the step was compiled from. The first is of the whole batch.
        context: what its passes were given, and its kernel passes will be.
        history: the first segment's IR after each pass, if the request was to record it.
    """

    form: BatchForm
    segments: list[Segment] = field(default_factory=list)
    passes: list[str] = field(default_factory=list)
    mixing_op: Op | None = None
    without_rule: list[Op] = field(default_factory=list)
    output: OutputForm | None = None
    decisions: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    captures: list[Capture] = field(default_factory=list)
    history: History = field(default_factory=History)
    context: Context | None = None
    alone: Op | None = None
    static: Callable[[], Compiled] | None = None
    lent: Lent | None = None


@collector_paused()
def compile_step(request: Request) -> Compiled:
    """Capture, rewrite, partition and check one training step."""
    batch, whole = request.batch, _capture(request, request.batch, request.shapes)
    data_ranks = 1 if request.fewest else math.prod(map(request.mesh.size, data_axes_of(request.strategy)))
    shapes, steps = request.shapes or batch.shapes, request.strategy.accumulate_steps
    form = BatchForm(shapes, batch.per_sample, steps, data_ranks, whole.symbols, request.fewest, True, batch.size)
    form.is_as_joined = request.caller is None
    compiled = Compiled(form, output=whole.output, decisions=dict(request.decisions), captures=[whole.source])
    compiled.static = static_twin(request)
    compiled.warnings += whole.warnings
    if steps > 1 and request.task == "train" and (hooked := request.capturer.subject.hooked_tensors()):
        compiled.warnings.append(
            f"The hook on {hooked[0]} sees the gradient of each micro-batch, as in plain gradient accumulation.\n"
            "  For their sum, use a hook on the optimizer's step."
        )
    if request.task == "train":
        compiled.decisions[_HAS_TRAINED] = True
    strategy = _with_requested_sections(request.strategy, whole, compiled.warnings)
    rules = RuleTable.of(records_of(strategy))
    has_branches = bool(whole.source.export.recording.branches)
    context = Context(strategy, rules, request.device, compiled.notes, compiled.decisions, has_branches)
    compiled.context = context
    if request.fewest is None and not any(tensor.is_meta for tensor in batch.tensors):
        context = replace(context, batch=batch.tensors)
    is_part = any(key.startswith(CALLEE) for key in batch.constants)
    history = compiled.history = History(request.record_passes)
    passes = Passes(context, history)
    compiled.passes = passes.names
    compiled.alone, compiled.lent = _prepare(request, whole, passes)
    if request.fewest is None and data_ranks * steps > 1:
        form.can_be_dealt = takes_any_order(whole.program, rules, _samples_of(whole.program, batch))
    build = _micro_batch_builder(request, whole, passes, compiled)
    # What a later segment must do as the first did: where states are stored and how sums lie.
    layouts: dict[str, DistAttr] = {}
    for samples, count in form.runs():
        program = build(samples)
        program.micro_batches, program.needs_whole_update = count, request.needs_whole_update
        program.whole_parameters = request.whole_parameters
        _lay_out_inputs(program, request)
        history.note("micro-batches", program)
        _rewrite_forward(program, passes, layouts)
        if request.caller is not None and not can_pause(program):
            return compile_step(replace(request, caller=replace(request.caller, runs_ahead=True)))
        if request.task == "train" and not compiled.segments and passes.are_all and not is_part:
            _check_axes_are_used(program)
        if not compiled.segments:
            compiled.without_rule = [
                op for op in program.ops if op.operands and op.results and context.rules.rule(op) is None
            ]
        trains = bool(request.trainable if compiled.lent is None else compiled.lent.differentiated)
        _append_backward(program, passes, layouts, trains, request.caller is not None)
        if request.fewest is not None:
            require_alike_across_shares(program)
        compiled.segments.append(Segment(program, passes.partition(program), samples))
        if request.caller is not None:
            put_off_refreshing(compiled.segments[-1].classes)
        history.is_on = False
    _check_segments_agree(compiled.segments)
    return compiled


def static_twin(request: Request) -> Callable[[], Compiled] | None:
    """For `Compiled.static`."""
    return (
        partial(compile_step, replace(request, shapes=None, batch=request.batch.hollow())) if request.shapes else None
    )


@dataclass(frozen=True)
class Draft:
    """The forward program of the whole batch, before any layout is chosen. `Outline` describes the fields."""

    program: Program
    strategy: Strategy
    rules: RuleTable
    addresses: dict[Op, str]
    mixing_op: Op | None
    is_annotated: bool


def draft_step(request: Request, without: Collection[str]) -> Draft:
    """Capture a step, and run the forward passes of all plugins but those named."""
    captured = _capture(request, request.batch)
    program, addresses = captured.program, captured.program.addresses()
    strategy = _with_requested_sections(request.strategy, captured, [])
    rules = RuleTable.of(records_of(strategy))
    off = {name: {"enable": False} for name, plugin in strategy.registry.section_owners.items() if plugin in without}
    passes = Passes(Context(strategy.merged(off), rules, request.device))
    _prepare(request, captured, passes)
    mixing_op = SampleFlow(program, rules, request.batch.size, request.batch.per_sample).mixing_op()
    as_one_micro_batch(program)
    program.needs_whole_update, program.whole_parameters = request.needs_whole_update, request.whole_parameters
    _lay_out_inputs(program, request)
    passes.run_pre(program, "forward")
    is_annotated = bool(captured.reads_mesh or captured.layouts or strategy.annotate)
    return Draft(program, strategy, rules, addresses, mixing_op, is_annotated)


def _capture(request: Request, batch: Batch, shapes: Sequence[Shape] | None = None) -> Captured:
    records, marked = records_of(request.strategy), request.strategy.per_sample
    return request.capturer.capture(batch, request.task, request.trainable, records, shapes, marked)


def _prepare(request: Request, captured: Captured, passes: Passes) -> tuple[Op | None, Lent | None]:
    """Apply the annotations and the capture passes. Returns `Compiled.alone` and `Compiled.lent`."""
    program, strategy = captured.program, passes.context.strategy
    program.use_records(records_of(strategy))
    program.data_axes = data_axes_of(strategy)
    if request.task == "train" and request.caller is None and "loss" not in program.outputs:
        add_any_loss(program)
    if request.task in ("evaluate", "measure"):
        report_loss_terms(program)
    if request.task == "train" and request.caller is not None:
        report_loss_count(program)
    aliases = {name: entry.aliases for name, entry in request.capturer.subject.tensors.items()}
    strict = request.task == "train" and _HAS_TRAINED not in request.decisions
    apply_annotations(captured, request.strategy.annotate, aliases, strict)
    samples = _samples_of(program, request.batch)
    is_cut = strategy.accumulate_steps > 1 or any(program.mesh.size(axis) > 1 for axis in program.data_axes)
    follow_samples_through(program, passes.context.rules, samples, is_cut, request.device, request.fewest is not None)
    keep_channels_last(program, request.capturer.subject.channels_last, request.batch.given)
    if request.strategy.rng == "exact":
        make_draws_exact(program)
    passes.history.note("capture", program)
    passes.run_pre(program, "capture")
    program.states = {name: state for name, state in program.states.items() if state.value.users}
    check_meshes(program)
    rules, batch = passes.context.rules, request.batch
    if request.caller is not None:
        caller = replace(request.caller, runs_ahead=True) if strategy.accumulate_steps > 1 else request.caller
        can_repeat = not program.find("island")
        norms = request.capturer.subject.synchronised_norms()
        return None, lend_outputs(program, rules, samples, caller, batch.with_gradient, norms, can_repeat)
    if request.fewest is None:
        return None, None
    return compute_shares_apart(program, rules, samples, batch.has_only_samples, request.averages), None


def _samples_of(program: Program, batch: Batch) -> list[Value]:
    return [entry.value for entry, rows in zip(program.inputs, batch.per_sample, strict=True) if rows]


def _with_requested_sections(strategy: Strategy, captured: Captured, warnings: list[str]) -> Strategy:
    strategy = Strategy(strategy)
    for name, reason in captured.requests.items():
        if name not in strategy.registry.sections:
            warnings.append(f"The model {reason}, which no plugin here provides.\n  Install meshpass-{name}.")
        elif "enable" not in getattr(strategy, name).model_fields_set:
            getattr(strategy, name).enable = True
    return strategy


def _micro_batch_builder(
    request: Request, whole: Captured, passes: Passes, compiled: Compiled
) -> Callable[[int], Program]:
    """A function from the size of a micro-batch to its forward program."""
    batch, form = request.batch, compiled.form
    if min(request.strategy.accumulate_steps, batch.size) > 1:
        flow = SampleFlow(whole.program, passes.context.rules, form.samples, batch.per_sample)
        compiled.mixing_op = flow.mixing_op()
        form.in_any_order = compiled.mixing_op is None
    if sum(count for _, count in form.runs()) == 1:
        compiled.mixing_op = None
        as_one_micro_batch(whole.program)
        return lambda _samples: whole.program
    if compiled.mixing_op is None:
        return ExactSplit(flow).build
    batch.require_only_samples(f"under accumulate_steps {compiled.mixing_op} makes it necessary to cut each")
    compiled.warnings.append(
        f"{compiled.mixing_op} mixes the samples of a batch, or has no rule to show that it does not, so each "
        "micro-batch is computed alone and the results are averaged, as in plain gradient accumulation.\n"
        "  Use accumulate_steps: 1 for the whole batch's result."
    )

    def averaged(samples: int) -> Program:
        shapes = [(samples, *s[1:]) if rows else s for s, rows in zip(form.shapes, batch.per_sample, strict=True)]
        try:
            captured = _capture(request, batch.resized(typical(samples)), shapes if form.is_symbolic else None)
        except CaptureError as error:
            raise uncuttable(batch, typical(samples), request.strategy.accumulate_steps, error) from error
        with passes.history.paused():
            _prepare(request, captured, passes)
        refuse_references_across_samples(whole.program, captured.program, request.strategy.accumulate_steps)
        compiled.captures.append(captured.source)
        # Ranks whose shares differ in size must still weigh a micro-batch alike.
        weight = 1 / sum(count for _, count in form.runs()) if request.fewest else samples / form.samples
        as_averaged(captured.program, samples, form.samples, weight, whole.program.outputs)
        return captured.program

    return averaged


def _lay_out_inputs(program: Program, request: Request) -> None:
    program.inputs = [entry for entry in program.inputs if entry.value.users]
    for entry in program.inputs:
        split = request.fewest is None and (entry.position is None or request.batch.per_sample[entry.position])
        entry.value.dist = DistAttr(
            program.mesh, dict.fromkeys(program.data_axes, Shard(0)) if split else {}, program.data_axes
        )


def _rewrite_forward(program: Program, passes: Passes, layouts: dict[str, DistAttr]) -> None:
    verify(program)
    passes.run_pre(program, "forward")
    check_early(program)
    stored = {
        state: dist
        for name, state in program.states.items()
        if state.kind != "constant" and (dist := layouts.get(f"state:{name}"))
    }
    for op in program.find("accumulate"):
        if dist := layouts.get(op["key"]):
            op.dist, op.result.dist = OpDist(dist.mesh, (dist,), (dist,)), dist
    complete(program, passes.context.rules, stored)
    group_repeated_heads(program, passes.context.rules, passes.context.device)
    passes.history.note("complete", program)
    layouts |= {f"state:{name}": state.value.layout for name, state in program.states.items()}


def _append_backward(
    program: Program, passes: Passes, layouts: dict[str, DistAttr], trains: bool, is_lent: bool
) -> None:
    if trains and (gradients := differentiate(program, layouts)):
        append_update(program, gradients, None if is_lent else passes.context.strategy.max_grad_norm)
    layouts |= {op["key"]: op.result.layout for op in program.find("accumulate")}
    settle(program, passes.context)
    passes.history.note("differentiate", program)
    passes.run_pre(program, "step")
    if is_lent:
        leave_update_to_caller(program)
    expand_grad_norm(program)
    settle(program, passes.context)
    passes.history.note("gradient norm", program)


def _check_axes_are_used(program: Program) -> None:
    mesh = program.mesh
    layouts = {dist for op in program.ops for dist in (*op.layout.operands, *op.layout.results)}
    layouts |= {state.value.layout for state in program.states.values()}
    used = {*program.data_axes, *program.position_axes}  # A batch may have one sample, or one position.
    used |= {axis for dist in layouts for axis in (*dist.order, *dist.partial_axes)}
    for other in {dist.mesh for dist in layouts} - {mesh}:
        used.update(mesh.narrowed_axes(other) or mesh.dim_names)
    for axis in mesh.dim_names:
        if mesh.size(axis) > 1 and axis not in used:
            raise StrategyError(
                f"Nothing uses the mesh axis {axis!r}, so its {mesh.size(axis)} ranks would repeat the same work.\n"
                f"  Name it {BATCH_AXIS!r} to split the batch, turn on a plugin that uses it, or annotate with it."
            )


def _check_segments_agree(segments: Sequence[Segment]) -> None:
    def carried(program: Program) -> dict[str, object]:
        values = {op["key"]: op.result for op in program.find("accumulate")}
        values |= {name: state.value for name, state in program.states.items() if state.kind != "constant"}
        return {key: (value.shape, value.dtype, value.dist) for key, value in values.items()}

    first, last = carried(segments[0].program), carried(segments[-1].program)
    if differing := [key for key in first | last if first.get(key) != last.get(key)]:
        raise CompileError(
            f"Micro-batches of {segments[0].samples} and of {segments[-1].samples} samples disagree on "
            f"{differing[0]}.\n  Choose an accumulate_steps that divides the batch."
        )
