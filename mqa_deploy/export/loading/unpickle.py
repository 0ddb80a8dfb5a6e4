"""Loading a pickled model without running the pickle.

PyTorch's restricted loader first reads the file with an inert PickledObject in place of every class and function.
The model is then rebuilt from the records: layers get their saved attributes, and no constructor runs.
"""

import enum
import pickle
import threading
import types
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from torch import nn

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.export.loading.user_code import Resolver

# Records of these would be harmless too, but no checkpoint has a reason to name them, so the user should know.
ALARMING_MODULES = ("importlib", "nt", "os", "pip", "posix", "pty", "runpy", "shutil", "socket", "subprocess", "sys")
ALARMING_BUILTINS = ("__import__", "compile", "eval", "exec", "open")
NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace", "ultralytics.utils.IterableSimpleNamespace")
PLAIN_BUILTINS = {"builtins.slice": slice, "builtins.range": range, "builtins.frozenset": frozenset}
_ALLOW_LIST_LOCK = threading.Lock()
READ_ERRORS = (
    pickle.UnpicklingError,
    RuntimeError,
    ValueError,
    EOFError,
    LookupError,
    OSError,
    TypeError,
    AttributeError,
)


class PickledObject:
    """An object as the pickle describes it. Each class or function that the pickle names is a subclass."""

    path: ClassVar[str]
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any) -> "PickledObject":
        record = super().__new__(cls)
        record.args = args
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state


class MissingCode(Exception):
    """The model used something that could not be resolved."""


class Tampered(Exception):
    """The pickle describes something that no honest model holds."""


class Missing(nn.Module):
    """Stands for something unresolved. Harmless unless the model uses it, as it never does a loss."""

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MissingCode

    forward = __bool__ = __getitem__ = __iter__ = __float__ = __index__ = refuse

    def __eq__(self, other: object) -> bool:
        if self is not other:
            self.refuse()
        return True

    __hash__ = nn.Module.__hash__


def read_records(path: Path) -> Any:
    try:
        with _only_torchs_own_globals():
            return _load_with_stand_ins(path)
    except READ_ERRORS as error:
        cause = brief(error.__context__ or error)
        raise DeployError(
            f"{path} is truncated, damaged or not a PyTorch checkpoint ({cause}). "
            "Expected the best.pt or last.pt that training wrote: copy it again."
        ) from error


def _load_with_stand_ins(path: Path) -> Any:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    for name in names:
        if _is_alarming(name):
            raise DeployError(f"{path} asks to run {name}, which no model needs. It was not run. Do not trust it.")
    stand_ins = [(type("PickledObject", (PickledObject,), {"path": name}), name) for name in names]
    with torch.serialization.safe_globals(list(stand_ins)):
        # Not by its usual name, `torch.load`, which leads back here while a model is being trained.
        return torch.serialization.load(path, map_location="cpu", weights_only=True)


def _is_alarming(name: str) -> bool:
    module, _, function = name.rpartition(".")
    if module == "builtins":
        return function in ALARMING_BUILTINS
    return module.partition(".")[0] in ALARMING_MODULES


@contextmanager
def _only_torchs_own_globals() -> Iterator[None]:
    """The allow-list is process-wide, and Ultralytics adds real classes to it, which a pickle could then call."""
    with _ALLOW_LIST_LOCK:
        allowed = torch.serialization.get_safe_globals()
        torch.serialization.clear_safe_globals()
        try:
            yield
        finally:
            torch.serialization.add_safe_globals(allowed)


class Rebuilder:
    """Turns records into real objects. Each is built once, so that what the model shared stays shared."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._built: dict[int, Any] = {}
        self._resolved: dict[str, Any] = {}

    @property
    def missing(self) -> list[str]:
        return [path for path, found in self._resolved.items() if found is None]

    def build(self, item: Any) -> Any:
        if id(item) in self._built:
            return self._built[id(item)]
        if isinstance(item, PickledObject):
            built = self._object(item)
        elif isinstance(item, type) and issubclass(item, PickledObject):
            built = self._reference(item.path)
        elif isinstance(item, dict):
            pairs = [(self.build(key), self.build(value)) for key, value in item.items()]
            _refuse_special_names(pairs)
            built = OrderedDict(pairs) if isinstance(item, OrderedDict) else dict(pairs)
        elif type(item) in (list, tuple, set):
            built = type(item)(map(self.build, item))
        elif isinstance(item, torch.Tensor):
            built = self._built[id(item)] = _bare_tensor(item)
            vars(built).update(self.build(vars(item)))
        elif callable(item):  # one of the few things that PyTorch's loader itself lets a pickle name
            built = Missing()
        else:
            return item
        self._built[id(item)] = built
        return built

    def _resolve(self, path: str) -> Any:
        if path not in self._resolved:
            self._resolved[path] = self._resolver.resolve(path)
        return self._resolved[path]

    def _reference(self, path: str) -> Any:
        """A class or function kept as an attribute. Other classes' constructors could load files or call `eval`."""
        found = self._resolve(path)
        return found if found is not None and self._resolver.may_be_called(found) else Missing()

    def _object(self, record: PickledObject) -> Any:
        path = record.path
        if path.startswith("numpy."):
            return _numpy_value(record)
        if path.startswith("pathlib."):
            return _path_text(record)
        if path == "builtins.getattr":
            return self._method(*record.args)
        if path in PLAIN_BUILTINS:
            return PLAIN_BUILTINS[path](*self.build(record.args))
        if path == "functools.partial":
            function, args, keywords, _ = self.build(record.state)
            return partial(function, *args, **(keywords or {}))
        return self._instance(record)

    def _instance(self, record: PickledObject) -> Any:
        """The object is noted as built before its attributes are, since they may refer back to it."""
        cls = types.SimpleNamespace if record.path in NAMESPACES else self._resolve(record.path)
        if not isinstance(cls, type):
            missing = self._built[id(record)] = Missing()
            self.build(record.state)  # so that the classes inside it are named too
            return missing
        if issubclass(cls, enum.Enum):
            (value,) = self.build(record.args)  # given more, Enum would make a new class
            return cls(value)
        if issubclass(cls, tuple):
            return tuple.__new__(cls, self.build(record.args))
        built = self._built[id(record)] = cls.__new__(cls)
        _set_state(built, self.build(record.state or {}))
        return built

    def _method(self, owner: Any, name: str) -> Any:
        """`fuse()` and some blocks store one of their own forward methods as an attribute."""
        layer = self.build(owner)
        if isinstance(layer, nn.Module) and name.lstrip("_").startswith("forward") and hasattr(type(layer), name):
            return getattr(type(layer), name).__get__(layer)
        self._resolved[f"the method {name}"] = None
        return Missing()


def plain_data(item: Any) -> Any:
    """Settings and training state: numbers, text, tensors and containers of them. Any other object becomes None."""
    if isinstance(item, PickledObject):
        if item.path.startswith("numpy."):
            return plain_data(_numpy_value(item))
        if item.path.startswith("pathlib."):
            return _path_text(item)
        return None
    if isinstance(item, dict):
        return {plain_data(key): plain_data(value) for key, value in item.items()}
    if type(item) in (list, tuple, set):
        return type(item)(map(plain_data, item))
    if isinstance(item, torch.Tensor):
        return _bare_tensor(item)
    return None if callable(item) else item


def _set_state(built: Any, state: Any) -> None:
    if hasattr(type(built), "__setstate__"):
        type(built).__setstate__(built, state)
    elif isinstance(state, dict):
        vars(built).update(state)
    else:
        raise Tampered(f"fill a {type(built).__name__} from a {type(state).__name__}")
    # `__setstate__` may take its state in any form, such as a list of pairs, so the result is what counts.
    _refuse_special_names(getattr(built, "__dict__", {}).items())


def _refuse_special_names(attributes: Iterable[tuple[Any, Any]]) -> None:
    """Copying or saving an object calls its `__deepcopy__` or `__reduce_ex__`, even one that is a mere attribute.

    Saving it can also import the module that its `__module__` names.
    """
    for name, value in attributes:
        is_special = isinstance(name, str) and name.startswith("__") and name.endswith("__")
        if is_special and (callable(value) or name == "__module__"):
            raise Tampered(f"replace an object's {name}")


def _path_text(record: PickledObject) -> str:
    return "/".join(map(str, record.args))


def _bare_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without the hooks and attributes that a pickle can give a tensor."""
    data = torch.Tensor.detach(tensor)
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


def _numpy_value(record: PickledObject) -> Any:
    """Numbers and arrays of numbers, read from their bytes."""
    if record.path.endswith(".scalar"):
        dtype, data = record.args
        shape, is_fortran_order = (), False
    elif record.path.endswith("._reconstruct"):
        _, shape, dtype, is_fortran_order, data = record.state
    else:
        return Missing()
    if not isinstance(data, bytes):
        return Missing()
    type_code, byte_order = dtype.args[0], dtype.state[1]
    flat = np.frombuffer(data, np.dtype(type_code).newbyteorder(byte_order))
    array = flat.reshape(shape, order="F" if is_fortran_order else "C").copy()
    return array[()]  # this turns an array without axes into a number, and leaves any other as it is
