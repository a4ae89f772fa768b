"""A hash of all that decides what an object does: its state, its code, and the variables that code reads.

It follows the pickle protocol, and goes further where pickle would only name a function or a class. An object
can define `__fingerprint__()`, which returns what stands for it within this process.
"""

import contextlib
import copyreg
import ctypes
import dis
import functools
import importlib.util
import io
import logging
import multiprocessing.managers
import multiprocessing.queues
import multiprocessing.sharedctypes
import multiprocessing.synchronize
import os
import pickle
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import (
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import xxhash
from PIL import Image, ImageFile

from s3stream.packages import is_common_library, is_library, package_of, source_digest

MAX_BYTES = 256 << 20
"""Hashing more than this would take longer than starting new workers."""

# These hold nothing that a result depends on, though they may change or refuse to be pickled.
_PLUMBING = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    io.IOBase,
    logging.Logger,
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
    multiprocessing.synchronize.SemLock,
    weakref.finalize,
)
_ATOMS = (int, float, str, bool, type(None))
_CTYPES = ctypes.c_int.__mro__[-2]  # The base class of all ctypes values has no public name.

_IsOpaque = Callable[[str | None], bool]
"""Says of a module's name whether its functions and classes are only named, and not looked into."""


class CodeDigest(NamedTuple):
    """The result of `code_digest`."""

    text: str
    size: int
    """The bytes that were hashed, which tells what doing it again would cost."""


class _CannotTell(Exception):
    """The object holds something whose state cannot be seen, or is too large."""


def fingerprint(value: object) -> str | None:
    """Return a hash that changes if a new worker would see `value` otherwise, or None if that is unknown.

    It is only good for comparing within one process.
    """
    environment = dict(os.environ), ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
    sink = _HashingFile(MAX_BYTES)
    try:
        _StatePickler(sink, is_common_library).dump((value, environment, torch.get_default_dtype()))
    except Exception:  # A user's `__reduce__` can raise anything.
        return None
    return sink.hash.hexdigest()


def code_digest(function: object, sources: dict[str, bytes] | None = None) -> CodeDigest:
    """Return a hash of a function and all that it reads, which is the same in every run of a program.

    Of an object that cannot be pickled, or that has a `__fingerprint__`, only the type counts. Installed
    code is not looked into, as what it keeps in its variables differs between runs. But it may be the user's
    own, so unless it is a common library, its source files count. So do those of a module not yet imported.
    `sources` keeps each package's hash for later calls.
    """
    sink, unseen = _HashingFile(sys.maxsize), set[str]()
    sources = {} if sources is None else sources

    def is_opaque(module_name: str | None) -> bool:
        if (is_library(module_name) or module_name not in sys.modules) and not is_common_library(module_name):
            unseen.add(package_of(module_name))
        return is_library(module_name)

    _PortablePickler(sink, is_opaque).dump(function)
    for package in sorted(unseen):
        if package not in sources:
            sources[package] = source_digest(package)
        sink.write(sources[package])
    return CodeDigest(sink.hash.hexdigest(), sink.size)


def reachable(value: object, kinds: tuple[type, ...]) -> list[Any]:
    """Return the instances of `kinds` that `value` holds or its code reads, without those inside them."""
    finder = _Finder(kinds)
    finder.dump(value)
    return finder.found


class _HashingFile:
    """A file that hashes what is written to it."""

    def __init__(self, limit: int) -> None:
        self.hash = xxhash.xxh3_128()
        self.size = 0
        self._limit = limit

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.size > self._limit:
            raise _CannotTell
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _Described:
    """Heads a description in a pickle that nobody will load."""


def _reduced_to(description: object) -> tuple[Any, ...]:
    # As the state, the description is pickled after its object is noted, so it may refer back to it.
    return _Described, (), [description]


class _StatePickler(pickle.Pickler):
    def __init__(self, sink: _HashingFile, is_opaque: _IsOpaque) -> None:
        super().__init__(sink, protocol=5)
        self._is_opaque = is_opaque

    def reducer_override(self, value: Any) -> Any:
        if value is _Described:
            return NotImplemented
        description = _describe(value, self._is_opaque)
        if description is None:
            description = _reduce(value)
        return _reduced_to(description)


class _Finder(_StatePickler):
    def __init__(self, kinds: tuple[type, ...]) -> None:
        super().__init__(_HashingFile(sys.maxsize), is_common_library)
        self._kinds = kinds
        self.found: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self._kinds):
            self.found.append(value)
        elif not isinstance(value, np.ndarray | torch.Tensor):
            with contextlib.suppress(Exception):
                return super().reducer_override(value)
        return _reduced_to(None)


class _PortablePickler(_StatePickler):
    """Leaves out what differs between runs: the order of sets, and which equal values are one object."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset):
            value = " ".join(sorted(code_digest(item).text for item in value))
        elif type(value) is bytes or (type(value) is tuple and all(type(item) in _ATOMS for item in value)):
            value = repr(value)
        if type(value) is str:  # pickle would note a text, and refer back to it. It never notes a number.
            return xxhash.xxh3_64_intdigest(value.encode(errors="surrogatepass"))
        return None

    def reducer_override(self, value: Any) -> Any:
        if not hasattr(type(value), "__fingerprint__"):
            with contextlib.suppress(Exception):
                return super().reducer_override(value)
        return _reduced_to(_name_of(type(value)))


def _reduce(value: Any) -> object:
    """Return what pickle would save, without its checks that the result could be loaded again."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(5)
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _describe(value: Any, is_opaque: _IsOpaque) -> object:
    """Return what stands for `value`, or None if its own way of pickling says enough."""
    kind = type(value)
    if hook := getattr(kind, "__fingerprint__", None):
        return [hook(value)]
    if kind is FunctionType:
        return _describe_function(value, is_opaque)
    if kind is CodeType:
        return value.co_code, value.co_consts, value.co_names, value.co_varnames
    if isinstance(value, type):
        return _describe_class(value, is_opaque)
    if isinstance(value, ModuleType):
        return _describe_module(value, is_opaque)
    if isinstance(value, _PLUMBING) or _is_global_generator(value):
        return kind.__name__
    return _describe_wrapper(value) or _describe_memory(value)


def _describe_module(module: ModuleType, is_opaque: _IsOpaque) -> object:
    """Any variable of a user's module that is passed around may be read, as with `self.config.SIZE`."""
    if is_opaque(module.__name__):
        return module.__name__
    variables = {name: value for name, value in vars(module).items() if not name.startswith("__")}
    return module.__name__, _with_module_names(variables)


def _with_module_names(variables: dict[str, object]) -> dict[str, object]:
    return {name: each.__name__ if isinstance(each, ModuleType) else each for name, each in variables.items()}


def _describe_function(function: FunctionType, is_opaque: _IsOpaque) -> object:
    closure = [_contents(cell) for cell in function.__closure__ or ()]
    defaults = function.__defaults__, function.__kwdefaults__
    if is_opaque(function.__globals__.get("__name__")):
        # A function that a library has made for the caller keeps the caller's arguments in its closure.
        is_made_for_caller = "<locals>" in function.__qualname__
        wrapped = vars(function).get("__wrapped__")
        return _name_of(function), wrapped, (closure, defaults) if is_made_for_caller else None
    return function.__code__, closure, defaults, vars(function), _globals_read(function, is_opaque)


def _globals_read(function: FunctionType, is_opaque: _IsOpaque) -> dict[str, object]:
    """Return the global variables that a function names, and the attributes it names of users' modules."""
    global_names, all_names = _names_in(function.__code__)
    found = {name: function.__globals__[name] for name in global_names if name in function.__globals__}
    pending = list(found.items())
    for name, full_name in _modules_imported_by(function):
        if not is_opaque(full_name):
            pending.append((name, sys.modules.get(full_name)))
    seen = set()
    while pending:
        path, module = pending.pop()
        if isinstance(module, ModuleType) and module not in seen and not is_opaque(module.__name__):
            seen.add(module)
            attributes = {f"{path}.{name}": vars(module)[name] for name in all_names if name in vars(module)}
            found |= attributes
            pending += attributes.items()
    return _with_module_names(found)


def _modules_imported_by(function: FunctionType) -> Iterator[tuple[str, str]]:
    """Yield the written and the full name of each module that a function's body imports."""
    for name, members in _imports_in(function.__code__):
        with contextlib.suppress(ImportError):  # The function would fail, if it came that far.
            full_name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
            yield name, full_name
            if isinstance(module := sys.modules.get(full_name), ModuleType):
                # What a package does not have yet is a submodule, which the function will import.
                submodules = [member for member in members if member not in vars(module)]
                yield from ((member, f"{full_name}.{member}") for member in submodules)


@functools.lru_cache(maxsize=4096)
def _imports_in(code: CodeType) -> list[tuple[str, tuple[str, ...]]]:
    """Return the modules that code imports, each with the names that it takes from it.

    Nested functions are included, and relative names keep their dots.
    """
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    names = []
    for number, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[number - 2].argval, steps[number - 1].argval  # They are loaded before it.
            names.append(("." * level + step.argval, members or ()))
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return names + [name for each in inner for name in _imports_in(each)]


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """Return the global names that code reads, and all the names that it uses, nested functions included."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    global_names = {step.argval for step in dis.get_instructions(code) if step.opname in loads}
    all_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_globals, inner_names = _names_in(constant)
            global_names.update(inner_globals)
            all_names.update(inner_names)
    return sorted(global_names), sorted(all_names)


def _describe_class(kind: type, is_opaque: _IsOpaque) -> object:
    if is_opaque(kind.__module__):
        return _name_of(kind)
    attributes = {name: value for name, value in vars(kind).items() if not _is_bookkeeping(name, value)}
    return kind.__name__, kind.__bases__, attributes


def _is_bookkeeping(name: str, value: object) -> bool:
    """Return whether Python keeps this class attribute for itself, as it does `__module__`."""
    return name == "_abc_impl" or (name.startswith("__") and not isinstance(value, FunctionType))


def _describe_wrapper(value: Any) -> object:
    """Describe the standard wrappers around functions and other objects, which pickle refuses or names."""
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod | type(_names_in)):
        return [value.__wrapped__]
    if isinstance(value, MappingProxyType):
        return [dict(value)]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, MemberDescriptorType | GetSetDescriptorType):
        return value.__name__
    return None


def _describe_memory(value: Any) -> object:
    """Describe arrays without copying them, and memory that processes share."""
    if isinstance(value, np.memmap) and value.filename and value.mode == "r":
        return value.filename, value.offset, value.shape, value.strides, value.dtype
    if isinstance(value, np.ndarray) and value.flags.forc and not value.dtype.hasobject:
        raw = np.asarray(value).reshape(-1, order="A").view(np.uint8).data
        state = getattr(value, "__dict__", None)
        return value.dtype.str, value.shape, value.flags.c_contiguous, pickle.PickleBuffer(raw), state
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized:
        flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
        return str(value.dtype), list(value.shape), flat.view(torch.uint8).numpy(), vars(value)
    if isinstance(value, torch.Generator):
        return [value.get_state()]
    if isinstance(value, multiprocessing.sharedctypes.SynchronizedBase):
        return [value.get_obj()]
    if isinstance(value, _CTYPES):
        return [bytes(cast(Any, value))]
    if isinstance(value, multiprocessing.managers.BaseProxy):
        raise _CannotTell  # Its state is in another process.
    return None


def _is_global_generator(value: object) -> bool:
    """Return whether this is a generator that the loader seeds, and that training keeps advancing."""
    generators = random.random.__self__, np.random.rand.__self__, torch.default_generator  # type: ignore[attr-defined]
    return any(value is generator for generator in generators)


def _name_of(value: Any) -> str:
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", "")
    return f"{module}.{name}" if is_library(module) else name


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None
