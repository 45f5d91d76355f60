"""All that a compiled step depends on, in a form that is equal from one launch to the next."""

from __future__ import annotations

import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any

import torch

import meshpass
from meshpass.capture.annotations import LAYOUT_ATTRIBUTE
from meshpass.capture.guards import Guards
from meshpass.capture.guards.walk import Identity
from meshpass.compiler import Request
from meshpass.layout.symbolic import sizes_in

_SEEN_THROUGH = """
    object lock RLock getset_descriptor member_descriptor method_descriptor wrapper_descriptor classmethod_descriptor
    property staticmethod classmethod mappingproxy ReferenceType ContextVar dict_keys dict_values dict_items
""".split()
"""Built-in classes whose objects have no state, or none that the guards do not reach."""
_LOOKS_OUTSIDE = frozenset("open read_text read_bytes load loadtxt exists is_file argv get_rank is_available".split())
"""Names by which code learns what stays the same within a process, so that no guard compares it."""
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))


class NotStorableError(Exception):
    """The step depends on something that the next launch could not compare."""


def _hashed(*items: Any) -> str:
    return hashlib.blake2b(repr(items).encode(), digest_size=16).hexdigest()


def of_job(request: Request) -> str:
    """What is known before the model has run: versions, code of the compiler, strategy, shapes."""
    subject, batch = request.capturer.subject, request.batch
    packages = [meshpass, *(info.load() for info in request.strategy.registry.plugins.values())]
    tensors = [
        (entry.aliases, entry.is_parameter, entry.tensor.shape, entry.tensor.dtype, _layout_of(entry.tensor))
        for entry in subject.tensors.values()
    ]
    shapes = request.shapes if sizes_in(list(request.shapes or ())) else batch.shapes
    return _hashed(
        (sys.version, torch.__version__, [_source_of(package) for package in packages]),
        (request.strategy.given(), request.mesh, request.mesh.ranks, request.device.type, _device_name(request.device)),
        (request.task, sorted(request.trainable), request.needs_whole_update, sorted(request.whole_parameters)),
        (request.fewest, request.averages, request.caller, _stable(request.decisions), request.capturer.paths.state()),
        (batch.signature(sizes=False), shapes, batch.per_sample, [tensor.is_contiguous() for tensor in batch.given]),
        (tensors, sorted(subject.channels_last), subject.keeps_gradients, type(subject).__qualname__),
    )


def of_state(guards: Guards) -> str:
    """The Python state that the step read, and the files whose code it ran."""
    ran = {event[1]: event[2] for event in guards.assumptions.events if event[0] == "code"}
    for code, variables in ran.items():
        is_loose = variables and variables is not globals_of(variables.get("__name__"))
        if is_loose and any(name in variables and not name.startswith("_") for name in code.co_names):
            raise NotStorableError(f"the globals of {code.co_qualname} are not those of an imported module")
    for code in (code for code in ran if _is_users(code) and not _LOOKS_OUTSIDE.isdisjoint(code.co_names)):
        raise NotStorableError(f"{code.co_qualname} may read a file, or ask about its process")
    for value in filter(_hides_state, guards.reached()):
        raise NotStorableError(f"it reads a {type(value).__name__}")
    files = {code.co_filename for code in ran}
    contents = [_contents_of(Path(file)) for file in sorted(files) if not file.startswith("<")]
    return _hashed(contents, sorted((path, _stable(token)) for path, token in guards.tokens.items()))


def globals_of(module: Any) -> Any:
    """Those of the imported module of this name, or None."""
    return getattr(sys.modules.get(module), "__dict__", None)


def _is_users(code: CodeType) -> bool:
    return not code.co_filename.startswith(_INSTALLED)


def _hides_state(value: Any) -> bool:
    """What stays the same within a process, unseen, but need not in the next: a memo, or an object of an extension."""
    kind = type(value)
    if kind is type(_source_of):
        return isinstance(code := getattr(value.__wrapped__, "__code__", None), CodeType) and _is_users(code)
    is_known = kind.__module__.partition(".")[0] in ("torch", "numpy", *sys.stdlib_module_names)
    return not is_known and not any(name in vars(base) for base in kind.__mro__ for name in ("__dict__", "__slots__"))


def _layout_of(tensor: torch.Tensor) -> Any:
    mesh, spec = getattr(tensor, LAYOUT_ATTRIBUTE, None) or (None, None)
    return mesh, mesh and mesh.ranks, spec


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""


def _contents_of(file: Path) -> str:
    return hashlib.blake2b(file.read_bytes(), digest_size=16).hexdigest()


@cache
def _source_of(package: object) -> str:
    if not isinstance(package, ModuleType) or package.__file__ is None:
        raise NotStorableError(f"the plugin {package!r} has no file")
    top = sys.modules[package.__name__.partition(".")[0]]
    folders: Iterable[str] = getattr(top, "__path__", ())
    files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
    return _hashed([_contents_of(file) for file in files or [Path(package.__file__)]])


def _stable(item: Any) -> str:
    """As `repr`, without addresses and without the order of sets."""
    if item is None or type(item) in (str, int, bool, float):
        return repr(item)
    if isinstance(item, Identity):
        return _stable(item.item)
    if isinstance(item, tuple | list):
        return f"({','.join(map(_stable, item))})"
    if isinstance(item, set | frozenset):
        return f"{{{','.join(sorted(map(_stable, item)))}}}"
    if isinstance(item, dict):
        return _stable(list(item.items()))
    if isinstance(item, CodeType):
        return _of_code(item)
    if isinstance(item, type | ModuleType | BuiltinFunctionType):
        return f"{getattr(item, '__module__', '')}.{getattr(item, '__qualname__', item.__name__)}"
    if type(item).__name__ in _SEEN_THROUGH:
        return type(item).__name__
    if isinstance(item, re.Pattern):  # Its repr is cut short.
        return repr((item.pattern, item.flags))
    if isinstance(item, torch.Tensor) or (not isinstance(item, str | bytes) and " at 0x" in repr(item)):
        raise NotStorableError(f"it reads a {type(item).__name__}")
    return repr(item)


def _of_code(code: CodeType) -> str:
    return _hashed(code.co_qualname, code.co_code, code.co_names, _stable(code.co_consts))
