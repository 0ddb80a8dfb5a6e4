"""Everything that we take from Ultralytics' private API, and every part of Ultralytics that we replace.

A new release of Ultralytics can break this module without notice, so look here first after an upgrade. The only other
ties to its internals are the methods that `AttentionTrainer` and `LabelledImages` override.

Modules that only training needs are imported where they are used, so that an export does not wait for them.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn
from ultralytics.nn import tasks
from ultralytics.utils import downloads

from mqa_deploy.core.manifest import Head
from mqa_deploy.core.patching import replaced

# For each head, the attribute of Detect that holds its box branch, and the key of its raw predictions.
BOX_BRANCHES: dict[Head, str] = {"nms": "cv2", "nms-free": "one2one_cv2"}
PREDICTION_KEYS: dict[Head, str] = {"nms": "one2many", "nms-free": "one2one"}


def heads_of(detect: Any) -> list[Head]:
    """The heads that `fuse()` has not deleted, Ultralytics' default first."""
    return [head for head, branch in BOX_BRANCHES.items() if getattr(detect, branch, None) is not None]


def reset_head(detect: Any) -> None:
    """Take the head out of Ultralytics' export mode, and make it compute its cached anchors again."""
    detect.export = False
    detect.shape = None


@contextmanager
def returning_every_anchor(detect: Any, head: Head) -> Iterator[None]:
    """Select one head, and skip its top-k, which is the runtime's job."""
    _allow_selecting_a_head(type(detect))
    detect.end2end = head == "nms-free"
    with replaced(detect, "postprocess", lambda every_anchor: every_anchor):
        yield


def _allow_selecting_a_head(detect_class: Any) -> None:
    """In the first releases of 8.4, `end2end` only reports whether there is an NMS-free head."""
    original = getattr(detect_class, "end2end", None)
    if isinstance(original, property) and original.fset is None:

        def is_selected(detect: Any) -> bool:
            return vars(detect).get("_end2end", original.__get__(detect))

        def select(detect: Any, value: bool) -> None:
            vars(detect)["_end2end"] = value

        detect_class.end2end = property(is_selected, select)


def without_box_decoding(detect: Any) -> AbstractContextManager[None]:
    def undecoded(predictions: dict[str, Tensor], *_: Any, **__: Any) -> Tensor:
        return predictions["boxes"][:, :4]

    return replaced(detect, "_get_decode_boxes", undecoded)


def parser_namespace() -> dict[str, Any]:
    """The names that a row of a model YAML can use. A fork adds its own blocks here."""
    return vars(tasks)


def set_routing(layer: nn.Module, index: int, source: Any, name: str) -> nn.Module:
    """Give a layer the attributes by which Ultralytics' forward loop routes it: `i` is its index, `f` its source."""
    parameter_count = sum(weight.numel() for weight in layer.parameters())
    vars(layer).update(i=index, f=source, type=name, np=parameter_count)
    return layer


def wrap_model_parser(wrapper: Callable[..., Any]) -> None:
    """From now on, building a model's layers calls `wrapper(original_parser, config, channels, verbose)`."""
    original = tasks.parse_model

    def parse_model(config: dict[str, Any], ch: int, verbose: bool = True) -> Any:
        return wrapper(original, config, ch, verbose)

    vars(tasks).update(parse_model=parse_model)


def wrap_yaml_loader(wrapper: Callable[..., dict[str, Any]]) -> None:
    """From now on, reading a model YAML calls `wrapper(original_loader, path)`."""
    from ultralytics.engine import model as engine

    original = tasks.yaml_model_load

    def yaml_model_load(path: Any) -> dict[str, Any]:
        return wrapper(original, path)

    for module in (tasks, engine):
        vars(module).update(yaml_model_load=yaml_model_load)


def add_default_callback(event: str, callback: Callable[..., None]) -> None:
    from ultralytics.utils.callbacks import default_callbacks

    default_callbacks[event].append(callback)


def set_image_reader(imread: Callable[..., Any]) -> None:
    """From now on, Ultralytics' data sets decode their images with this function."""
    from ultralytics.data import base

    vars(base).update(imread=imread)


def using_dataset_class(dataset_class: type) -> AbstractContextManager[None]:
    from ultralytics.data import build

    return replaced(build, "YOLODataset", dataset_class)


@contextmanager
def no_downloads() -> Iterator[None]:
    """Ultralytics would fetch a font for its plots and a model for its AMP check. It manages without both."""

    def never_a_url(*_: Any, **__: Any) -> bool:
        return False

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ConnectionError("mqa-deploy downloads nothing")

    with replaced(downloads, "is_url", never_a_url), replaced(downloads, "safe_download", refuse):
        yield


def forget_averaged_tensors(ema: Any) -> None:
    """The EMA lists the model's tensors once, so it must list them again after one has been replaced."""
    ema._pairs = None
