"""Looking a step up on disk, and putting it there.

A file's name has the fingerprint of the job. It starts with what capture read of Python's state, and the fingerprint of
that. The same is read of the model at hand, as the guards do before each step, and only then is the program loaded.
"""

from __future__ import annotations

import logging
import os
import time
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from meshpass.capture import Capture
from meshpass.capture.export import Export
from meshpass.capture.recording import Recording
from meshpass.compiler import Compiled, Request, compile_step
from meshpass.compiler.driver import static_twin
from meshpass.compiler.experiment import Experiment, current_experiment
from meshpass.compiler.garbage import collector_paused
from meshpass.cost.host import cache_folder
from meshpass.engine.stored.fingerprints import NotStorableError, of_job, of_state
from meshpass.engine.stored.pickling import Reader, Writer

_FEWEST_SECONDS = 0.5
_FEWEST_ELEMENTS = 10**6
_MOST_TRIED, _MOST_BYTES = 4, 2**30
_LOG = logging.getLogger("meshpass.cache")


def compile_or_load(request: Request) -> Compiled:
    """As `compile_step`. Whatever goes wrong with the cache only costs the compile, and is logged."""
    folder, subject = _folder(), request.capturer.subject
    is_usual = current_experiment() == Experiment() and not request.record_passes and request.capturer.pinned is None
    if folder is None or not is_usual or sum(tensor.numel() for tensor in subject.held()) < _FEWEST_ELEMENTS:
        return compile_step(request)
    try:
        job = of_job(request)
        files = sorted(folder.glob(f"{job}-*"), key=os.path.getmtime, reverse=True)
    except (NotStorableError, OSError) as error:
        _LOG.info("The step cannot be looked up: %s", error)
        return compile_step(request)
    for file in files[:_MOST_TRIED]:
        try:
            if (loaded := _load(file, request)) is not None:
                return loaded
        except Exception as error:
            _LOG.info("%s cannot be read: %r", file, error)
    start, compiled = time.perf_counter(), compile_step(request)
    try:
        if time.perf_counter() - start >= _FEWEST_SECONDS:
            _store(folder, job, compiled)
    except Exception as error:
        _LOG.info("The step is not stored: %s", error)
    return compiled


def _folder() -> Path | None:
    given = os.environ.get("MESHPASS_CACHE", "")
    return None if given.lower() in ("off", "0") else Path(given).expanduser() if given else cache_folder() / "steps"


@collector_paused()
def _load(file: Path, request: Request) -> Compiled | None:
    request.capturer.see(request.batch)
    with file.open("rb") as stream:
        if os.fstat(stream.fileno()).st_uid != os.getuid():  # Reading it runs code.
            return None
        reader = Reader(stream, request.strategy)
        assumed, expected = reader.read()
        guards = [request.capturer.guards_for(one) for one in assumed]
        if list(map(of_state, guards)) != expected or not all(one.hold() for one in guards):
            return None
        compiled: Compiled = reader.read()
    batch = request.batch
    if request.shapes and compiled.form.sizes_for(batch.shapes, request.mesh.ranks[0], request.fewest) is None:
        return None
    compiled.captures = [replace(one, guards=own) for one, own in zip(compiled.captures, guards, strict=True)]
    for capture in compiled.captures:
        request.capturer.adopt(capture)
    compiled.static = static_twin(request)
    compiled.notes.append(f"loaded from {file}")
    file.touch()
    return compiled


def _store(folder: Path, job: str, compiled: Compiled) -> None:
    for op in (op for segment in compiled.segments for op in segment.program.ops):
        # What a probe has found of such code would outlast a change to it.
        if "call" in op.args or (op.target and op.target.namespace != "aten" and op.kind not in op.table.records):
            raise NotStorableError(f"it calls {op}")
    captures = list(map(_without_graph, compiled.captures))
    states = [of_state(one.guards) for one in compiled.captures]
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=folder, prefix=".", delete=False) as draft:
        try:
            writer = Writer(draft)
            writer.write(([one.export.assumptions for one in captures], states))
            writer.write(replace(compiled, captures=captures, static=None))
            draft.flush()
            os.replace(draft.name, folder / f"{job}-{states[0]}")
        finally:
            Path(draft.name).unlink(missing_ok=True)
    _trim(folder)


def _without_graph(capture: Capture) -> Capture:
    made, recording, assumed = capture.export, capture.export.recording, capture.export.assumptions
    if assumed.uses_outside_tensors or assumed.warnings or recording.holds_model or not assumed.writes.is_portable:
        raise NotStorableError("it reads or keeps what belongs to this process")
    kept = ("paths_version", "checks", "branches", "mesh_was_read")
    hollow = Recording(recording.mesh, recording.device, **{name: getattr(recording, name) for name in kept})
    export = Export(hollow, made.results, made.rebound, made.output, made.ties)
    export.assumptions = assumed
    return replace(capture, export=export, guards=None)  # type: ignore[arg-type]


def _trim(folder: Path) -> None:
    """The files that were used longest ago go first."""
    total = 0
    for file in sorted(folder.glob("?" * 32 + "-" + "?" * 32), key=os.path.getmtime, reverse=True):
        if (total := total + file.stat().st_size) > _MOST_BYTES:
            file.unlink(missing_ok=True)
