"""Putting an island in the graph: running it once on examples, and leaving no trace of that."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from meshpass._torch import FakeTensor, example_size, outside_export, tree_flatten, tree_leaves
from meshpass.capture.captured_module import CapturedModule
from meshpass.capture.guards import Observer, Rehearsal
from meshpass.capture.guards.generators import global_generators, unmoved
from meshpass.capture.guards.numbers import fixed
from meshpass.capture.guards.walk import PLAIN
from meshpass.capture.islands.examples import Examples
from meshpass.capture.islands.island import Form, Island, Operand
from meshpass.capture.paths import UncapturableError
from meshpass.capture.recording import FunctionCall, Recording, current
from meshpass.errors import CaptureError, MeshpassError
from meshpass.ir.attention import choosing, chosen_backends
from meshpass.ops import Meta


class _ReachesOutError(Exception):
    """The code uses a tensor of the capture that it was not given. `name` is set if that is one of the model's."""

    def __init__(self, name: str | None, by_identity: bool = False) -> None:
        self.name, self.by_identity = name, by_identity


class IslandMaker:
    """Makes the islands of one capture.

    Attributes:
        leaked: by id, the tensors that a first run made, each with the error for the captured code's using it.
    """

    def __init__(
        self,
        recording: Recording,
        subject: CapturedModule,
        originals: Mapping[str, torch.Tensor],
        examples: Examples,
        names: Mapping[int, str],
    ) -> None:
        self._recording, self._subject, self._examples, self._names = recording, subject, examples, names
        self._rehearsals: list[tuple[Rehearsal, Island]] = []
        self._originals = originals
        self.leaked: dict[int, tuple[Any, Island]] = {}

    def make(self, scope: str, function: Callable[..., Any], owner: Any, arguments: Any, per_sample: bool) -> Any:
        """What `function` returns for `arguments`, which are `(args, kwargs)`, around new fake tensors."""
        recording = self._recording
        leaves, structure = tree_flatten(arguments)
        tensors = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())
        places = {id(tensor): Operand(position) for position, tensor in enumerate(tensors)}
        island = Island(
            scope,
            recording.scopes[-1] if recording.scopes else None,
            recording.paths.islands.get(scope, "is marked per_sample"),
            function,
            self._subject,
            Form(structure, tuple(places.get(id(leaf)) or _constant(leaf) for leaf in leaves)),
            [tensor.requires_grad for tensor in tensors],
            _present_modes(recording.device),
            self._tensors_of(owner, recording.paths.reached.get(scope, set())),
            per_sample,
        )
        for leaf in island.arguments.leaves:
            if island.parent is not None and not (isinstance(leaf, (*PLAIN, Operand, nn.Module)) or callable(leaf)):
                raise widened(island, f"passes {island} a {type(leaf).__name__}")
        try:
            made, changed = self._run_first(island, tensors)
        except (MeshpassError, _ReachesOutError):
            raise
        except Exception as error:
            vars(error)["is_plain"] = True
            if island.parent is None:
                raise
            raise widened(
                island, f"gives {island} arguments that are not enough ({type(error).__name__}: {error})"
            ) from error
        operands = [*tensors, *(self._subject.tensors[name].tensor for name in island.tensor_names)]
        if "autograd.grad" in island.why and _depend_on_each_other(operands):
            raise widened(island, f"computes some arguments of {island} from others")
        return self._mark(island, operands, made, changed)

    def _tensors_of(self, owner: Any, reached: set[str]) -> list[str]:
        modules = (
            owner.modules() if isinstance(owner, nn.Module) else self._subject.modules if owner is self._subject else ()
        )
        holders = {id(holder) for module in modules for holder in (vars(module), *vars(module).values())}
        entries = self._subject.tensors.items()
        return [name for name, entry in entries if name in reached or any(id(h) in holders for h, _ in entry.places)]

    def _run_first(self, island: Island, tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        recording, entries = self._recording, self._subject.tensors
        with outside_export(), _unrecorded(), unmoved(global_generators(recording.device)):
            given = [self._examples.of(tensor) for tensor in tensors]
            while True:
                own = [self._examples.of(self._originals[name], is_weight=True) for name in island.tensor_names]
                for name, tensor in zip(island.tensor_names, own, strict=True):
                    tensor.requires_grad_(entries[name].tensor.requires_grad)
                island.examples, before = [*given, *own], [tensor.detach().clone() for tensor in own]
                rehearsal, watch = Rehearsal(island.function, recording.device, self._subject), _Watch(self._names)
                self._rehearsals.append((rehearsal, island))
                buffers = [
                    i for i, name in enumerate(island.tensor_names, len(given)) if not entries[name].is_parameter
                ]
                island.written = buffers
                try:
                    with rehearsal.watching(), watch:
                        island.results, made, changed = island.call(island.examples)
                    island.draws = rehearsal.has_drawn() or watch.has_tossed
                    break
                except _ReachesOutError as error:
                    self._rehearsals.pop()[0].undo()
                    if error.name is None or (error.name in island.tensor_names and island.by_identity):
                        raise widened(island, f"hands {island} a tensor other than as an argument") from None
                    island.by_identity |= error.by_identity or error.name in island.tensor_names
                    island.tensor_names += [error.name] * (error.name not in island.tensor_names)
            for position, name in enumerate(island.tensor_names, len(given)):
                now = changed.get(position, island.examples[position])
                is_same = now.shape == before[position - len(given)].shape and _equal(
                    now, before[position - len(given)]
                )
                if entries[name].is_parameter and (position in changed or not is_same):
                    raise CaptureError(f"forward changes the parameter {name}.\n  Change it between steps.")
                if is_same and name not in recording.paths.reached.get(island.scope, ()):
                    changed.pop(position, None)
            island.examples = [tensor.detach() for tensor in island.examples] if island.is_per_sample else []
            made = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in made]
            changed = {position: tensor.detach() for position, tensor in changed.items()}
        island.written, island.generators, island.samples = list(changed), rehearsal.generators, self._examples.samples
        self.leaked |= {key: (reference, island) for key, reference in watch.made.items()}
        return made, list(changed.values())

    def _mark(
        self, island: Island, operands: list[torch.Tensor], made: list[torch.Tensor], changed: list[torch.Tensor]
    ) -> Any:
        recording, arguments = self._recording, operands[: len(island.needs_gradient)]
        if island.scope in recording.paths.static:
            [int(size) for tensor in arguments for size in tensor.shape]
        island.is_symbolic = any(isinstance(size, torch.SymInt) for t in arguments for size in t.shape) and (
            island.scope not in recording.paths.static
        )
        shapes = [_like_arguments(tuple(tensor.shape), arguments) for tensor in made]
        shapes += [tuple(operands[position].shape) for position in island.written]
        metas = [Meta(shape, (), tensor.dtype) for shape, tensor in zip(shapes, (*made, *changed), strict=True)]
        report = Meta((1 + max(len(operands), 1),), (), torch.float32)
        name, recording.holds_model = recording.add_check(island), True
        call = FunctionCall("an island", island.run, (*metas, report), recording.device, island, name)
        *results, status = recording.mark(call, operands or [torch.zeros((), device=recording.device)])
        recording.fetched[name] = status.detach()
        may_have_gradient = any(tensor.requires_grad for tensor in operands)
        for position, (fake, real) in enumerate(zip(results, made, strict=False)):
            # Another run may take another way to its result, on which that has a gradient.
            results[position] = fake = fake if real.requires_grad or may_have_gradient else fake.detach()
            self._examples.add(fake, real)
        for position, new in zip(island.written, results[len(made) :], strict=True):
            operands[position].copy_(new if position < len(arguments) else new.detach())
        assert island.results is not None
        returned, fetched = island.results.around(results, _Opaque(island, recording))
        recording.fetched |= {key: tensor.detach() for key, tensor in fetched.items()}
        return returned

    def undo(self) -> None:
        """Take back what the first runs assigned."""
        for rehearsal, _ in reversed(self._rehearsals):
            rehearsal.undo()

    def refuse_shared_state(self, observer: Observer) -> None:
        """What an island assigns exists only once the step runs, so the captured code must not read it."""
        for rehearsal, island in self._rehearsals:
            if island.parent is not None and (path := rehearsal.shared_with(observer)) is not None:
                raise widened(island, f"reads {path}, which {island} assigns")


def widened(island: Island, how: str) -> UncapturableError:
    """The error that makes an island of the code around this one."""
    if island.is_per_sample:
        return UncapturableError(None, f"{how}, though that is marked per_sample")
    return UncapturableError(island.parent, f"{how} ({island} {island.why})")


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _constant(leaf: Any) -> Any:
    return (
        int(leaf)
        if isinstance(leaf, torch.SymInt)
        else float(leaf)
        if isinstance(leaf, torch.SymFloat)
        else fixed(leaf)
    )


def _present_modes(device: torch.device) -> Callable[[ExitStack], object]:
    has_gradients, casts = torch.is_grad_enabled(), torch.is_autocast_enabled(device.type)
    dtype, backends = torch.get_autocast_dtype(device.type), chosen_backends()
    return lambda stack: (
        stack.enter_context(torch.set_grad_enabled(has_gradients)),
        stack.enter_context(torch.autocast(device.type, dtype, casts)),
        stack.enter_context(choosing(backends)),
    )


@contextmanager
def _unrecorded() -> Iterator[None]:
    token = current.set(None)
    try:
        yield
    finally:
        current.reset(token)


def _like_arguments(shape: tuple[int, ...], arguments: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    """A guess at how a result's sizes follow the arguments'. Each step checks it."""
    shapes = [tuple(tensor.shape) for tensor in arguments]
    symbolic = [size for one in shapes for size in (*one, math.prod(one[:2])) if isinstance(size, torch.SymInt)]

    def guess(dim: int, size: int) -> Any:
        in_place = [one[dim] for one in shapes if len(one) == len(shape) or dim < len(one) - 1]
        return next((option for option in (*in_place, *symbolic) if example_size(option) == size), size)

    return tuple(guess(dim, size) for dim, size in enumerate(shape))


def _depend_on_each_other(tensors: Sequence[torch.Tensor]) -> bool:
    """A gradient that is taken inside an island cannot follow such a dependence."""
    nodes = {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}
    leaves = {id(tensor) for tensor in tensors if tensor.grad_fn is None}
    unseen: list[Any] = [earlier for node in nodes for earlier, _ in node.next_functions]
    seen = set()
    while unseen:
        if (node := unseen.pop()) is not None and node not in seen:
            if node in nodes or id(getattr(node, "variable", None)) in leaves:
                return True
            seen.add(node)
            unseen += [earlier for earlier, _ in node.next_functions]
    return False


class _Watch(TorchFunctionMode):
    """Notes the tensors that a first run makes, and stops it at one that belongs to the capture."""

    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self._names, self.made = names, dict[int, Any]()
        self.has_tossed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, FakeTensor) or (isinstance(leaf, torch.Tensor) and id(leaf) in self._names):
                raise _ReachesOutError(self._names.get(id(leaf)), not isinstance(leaf, FakeTensor))
        if getattr(func, "__name__", "") == "backward":
            raise CaptureError("The model calls backward.\n  Return the loss; the Engine differentiates it.")
        results = func(*args, **(kwargs or {}))
        self.has_tossed |= getattr(func, "__name__", "").startswith("rand") and results.numel() == 1
        given = set(map(id, tree_leaves((args, kwargs))))
        for tensor in tree_leaves(results):
            if isinstance(tensor, torch.Tensor) and id(tensor) not in given:
                self.made[id(tensor)] = weakref.ref(tensor)
        return results


class _Opaque:
    """An object that an island returns, such as a cache. The captured code may pass it on, and nothing more."""

    def __init__(self, island: Island, recording: Recording) -> None:
        vars(self).update(_island=island, _recording=recording)

    def _use(self, *_args: Any) -> NoReturn:
        raise self._recording.remember(widened(self._island, f"uses an object that {self._island} returns"))

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._use()

    __len__ = __iter__ = __getitem__ = __bool__ = __call__ = __setattr__ = _use
