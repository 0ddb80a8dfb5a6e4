"""Finding the class that a checkpoint names, without letting the checkpoint choose what is imported."""

import enum
import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.weight_norm import WeightNorm
from ultralytics.nn.tasks import BaseModel

from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.files import PathLike, sha256
from mqa_deploy.core.patching import replaced
from mqa_deploy.export.loading.dotted_names import dotted_prefixes, is_within
from mqa_deploy.export.ultralytics_internals import parser_namespace

OURS = "mqa_deploy.models"
LAYER_PACKAGES = (
    "torch.nn.modules",
    "torch.ao.nn.quantized.modules.functional_modules",
    "torchvision.ops",
    "torchvision.models",
    "timm.layers",
    "timm.models",
    "einops.layers.torch",
    "ultralytics.nn",
    OURS,
)
# These are nn.Modules or enums too, but they load files, fetch models, use the network or compile source code.
NOT_LAYERS = (
    "ultralytics.nn.autobackend",
    "ultralytics.nn.backends",
    "ultralytics.nn.distill_model",
    "ultralytics.nn.text_model",
    "ultralytics.nn.tasks.ClassificationModel",
    "ultralytics.nn.tasks.WorldModel",
    "ultralytics.nn.tasks.YOLOEModel",
    "ultralytics.engine",
    "ultralytics.utils",
    "ultralytics.data",
    "torch.fx",
    "torch.jit",
    "torch.nn.parallel",
    "torchvision.models._api",
)
LIBRARIES = ("mqa_deploy", "numpy", "torch", "ultralytics")
ACTIVATIONS = ("elu", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "mish", "relu", "relu6", "sigmoid", "silu")
PURE_FUNCTIONS = {
    f"{function.__module__}.{function.__name__}": function
    for function in [*(getattr(nn.functional, name) for name in ACTIVATIONS), nn.functional.softmax, torch.tanh]
}
# The hook of `nn.utils.weight_norm`. It only multiplies two of a layer's tensors, and stores the product on the layer.
PURE_HOOKS = {"torch.nn.utils.weight_norm.WeightNorm": WeightNorm}


def import_code(source: PathLike) -> ModuleType:
    """Import a --code file or module. Its own folder is searched for whatever it imports in turn."""
    path = Path(source).expanduser()
    is_file = path.is_file()
    is_module_name = path.suffix != ".py" and all(part.isidentifier() for part in str(source).split("."))
    if not path.exists() and not is_module_name:
        raise DeployError(f"--code {source} does not exist; expected a .py file or a module's name.")
    if is_file or path.is_dir():
        path = path.resolve()
        folder, name = _import_root_and_name(path)
    else:
        folder, name = Path.cwd(), str(source)
    sys.path.append(str(folder))
    try:
        if is_file and "." not in name:
            return _import_file(path)
        module = importlib.import_module(name.removesuffix(".__init__"))
    except (Exception, SystemExit) as error:
        raise DeployError(f"--code {source} failed on import with {type(error).__name__}: {brief(error)}") from error
    finally:
        sys.path.remove(str(folder))
    if is_file and not path.samefile(module.__file__ or ""):
        raise DeployError(
            f"--code {source} belongs to the package {name.partition('.')[0]}, but another copy of that is installed. "
            "Install the copy that you trained with (pip install -e FOLDER), then export without --code."
        )
    return module


def _import_root_and_name(path: Path) -> tuple[Path, str]:
    """For /code/pkg/blocks.py, where pkg is a package, these are /code and "pkg.blocks"."""
    folder, name = path.parent, path.stem
    while (folder / "__init__.py").is_file():
        name = f"{folder.name}.{name}"
        folder = folder.parent
    return folder, name


def _import_file(path: Path) -> ModuleType:
    """Under a name of its own, so that `utils.py` or two files called `blocks.py` shadow nothing."""
    source = path.read_bytes()
    name = f"_user_code_{sha256(bytes(path) + source)[:12]}.{path.stem}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__, module.__package__ = str(path), ""
        try:
            exec(compile(source, str(path), "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


class Resolver:
    """Installed code answers by full path only. The user's --code supplies the rest, also by short name."""

    def __init__(self, code: Sequence[PathLike] = ()) -> None:
        self._modules = [import_code(source) for source in code]
        self.from_code: dict[str, Any] = {}
        """What --code has supplied, by the path that the checkpoint records."""
        self.shadowed: list[str] = []
        """Paths that are installed, although --code defines that name too."""

    def resolve(self, path: str) -> Any:
        """The class or function, or None."""
        installed = _find_installed(path)
        if installed is not None:
            if path.startswith("ultralytics.") and any(one is not installed for one in self._named(path)):
                self.shadowed.append(path)
            return installed
        matches = self._named(path)
        if not matches:
            return None
        match = self._only_match(path, matches)
        self._claim(match, path)
        return match

    def may_be_called(self, definition: Any) -> bool:
        """Whether a model may hold this class or function itself, and so call it with arguments of its choosing."""
        if not isinstance(definition, type):
            return True  # the only functions that resolve are pure ones and the user's own
        if issubclass(definition, BaseModel):
            return False  # its constructor evaluates a YAML
        return is_within(definition.__module__, "torch.nn.modules") or self._is_users_own(definition)

    def _only_match(self, path: str, matches: list[Any]) -> Any:
        """Among several, the one whose file is named as the module that the checkpoint records."""
        if len(matches) == 1:
            return matches[0]
        recorded_module, _, _ = path.rpartition(".")
        in_that_file = [match for match in matches if _last_part(match.__module__) == _last_part(recorded_module)]
        if len(in_that_file) != 1:
            places = " and ".join(Path(sys.modules[match.__module__].__file__ or "").name for match in matches)
            raise DeployError(f"{path} matches a class in each of {places}. Pass only the --code it was trained with.")
        return in_that_file[0]

    def _claim(self, definition: Any, path: str) -> None:
        """One definition may stand for only one of the checkpoint's classes."""
        for other_path, other in self.from_code.items():
            if other is definition and other_path != path:
                raise DeployError(
                    f"The checkpoint uses two classes, {other_path} and {path}, and --code has one of that name. "
                    "Pass each in a file named as the module it was trained in."
                )
        self.from_code[path] = definition

    def _named(self, path: str) -> list[Any]:
        """What --code defines under the last part of the path."""
        found = (vars(module).get(_last_part(path)) for module in self._modules)
        definitions = dict.fromkeys(filter(callable, found))
        return [one for one in definitions if self._is_users_own(one) or _is_third_party_layer(one)]

    def _is_users_own(self, definition: Any) -> bool:
        """Not something that their file merely imported from a library, such as `system` or `yaml.unsafe_load`."""
        package = _package_of(definition)
        if package in sys.stdlib_module_names or package in LIBRARIES:
            return False
        was_named = any(module.__name__.partition(".")[0] == package for module in self._modules)
        return was_named or not _is_installed(package)


def _last_part(dotted_name: str) -> str:
    return dotted_name.rpartition(".")[2]


def _package_of(definition: Any) -> str:
    return (getattr(definition, "__module__", None) or "builtins").partition(".")[0]


def _is_installed(package: str) -> bool:
    module = sys.modules.get(package)
    places = [getattr(module, "__file__", None) or "", *getattr(module, "__path__", ())]
    return any({"site-packages", "dist-packages"} & set(Path(place).parts) for place in places)


def _is_third_party_layer(definition: Any) -> bool:
    return is_layer_class(definition) and _package_of(definition) not in LIBRARIES


def is_layer_class(definition: Any) -> bool:
    return (
        isinstance(definition, type) and issubclass(definition, nn.Module) and not _does_more_than_compute(definition)
    )


def _does_more_than_compute(cls: type) -> bool:
    return any(is_within(f"{base.__module__}.{base.__name__}", *NOT_LAYERS) for base in cls.__mro__)


def _find_installed(path: str) -> Any:
    """The installed class or function of this full path, if a model may use it. Otherwise None."""
    if path in PURE_FUNCTIONS:
        return PURE_FUNCTIONS[path]
    if path in PURE_HOOKS:
        return PURE_HOOKS[path]
    module_name, _, name = path.rpartition(".")
    if is_within(module_name, *NOT_LAYERS) or "__" in module_name:
        return None
    found = _look_up(module_name, name)
    if not isinstance(found, type) or _does_more_than_compute(found):
        return None
    # A fork may import our class, but a pickle that names the fork's was not trained with ours.
    if is_within(found.__module__, OURS) and not is_within(module_name, OURS):
        return None
    return found if issubclass(found, nn.Module | enum.Enum) else None


def _look_up(module_name: str, name: str) -> Any:
    """Imports nothing but modules of the layer packages."""
    # A fork's parser has already imported its blocks, wherever they live.
    found = parser_namespace().get(name)
    if getattr(found, "__module__", None) == module_name:
        return found
    if not is_within(module_name, *LAYER_PACKAGES):
        return None
    try:
        found = vars(importlib.import_module(module_name)).get(name)
    except ImportError:
        return None
    # A layer's module also holds whatever it imported from elsewhere.
    defined_in = getattr(found, "__module__", None) or ""
    return found if is_within(defined_in, *LAYER_PACKAGES) else None


@contextmanager
def under_recorded_names(classes: dict[str, Any]) -> Iterator[None]:
    """While a model is pickled again, --code classes go by the paths that its checkpoint had for them."""
    with ExitStack() as stack:
        for path, definition in classes.items():
            module_name, _, name = path.rpartition(".")
            for package in dotted_prefixes(module_name):
                if package not in sys.modules:
                    sys.modules[package] = ModuleType(package)
                    stack.callback(sys.modules.pop, package)
            stack.enter_context(replaced(sys.modules[module_name], name, definition))
            # Not `replaced`, since a function keeps its `__module__` outside its `vars`.
            stack.callback(setattr, definition, "__module__", definition.__module__)
            definition.__module__ = module_name
        yield
