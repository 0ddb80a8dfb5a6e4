"""The model YAML inside a checkpoint is a program: Ultralytics evaluates its activation and calls what its rows name.

It is only built when the head must be made anew for other classes, and only after it has been checked here.
"""

import ast
import copy
import re
from typing import Any, NoReturn

import torchvision
from torch import nn
from ultralytics.nn.tasks import BaseModel

from mqa_deploy.core.errors import DeployError
from mqa_deploy.export.loading.user_code import is_layer_class
from mqa_deploy.export.ultralytics_internals import parser_namespace
from mqa_deploy.models.architecture import BLOCK_NAMES, Row, rows_of

# Such as nc, nearest-exact or IMAGENET1K_V1. A fork may evaluate these too, so none can be a call.
WORD = re.compile(r"[\w .+-]*")
# Where the parser looks for a row's layer, by the start of its name. An activation may also start with "torch.nn.".
NAMESPACES = {"nn.": vars(nn), "torch.nn.": vars(nn), "torchvision.ops.": vars(torchvision.ops), "": parser_namespace()}


def safe_to_build(config: dict[str, Any]) -> dict[str, Any]:
    """A copy that builds the same layers, and does nothing else. Any other YAML raises a DeployError."""
    _check_is_data(config)
    config = copy.deepcopy(config)
    activation = config.get("activation")
    if activation and not _is_layer_call(activation):
        _refuse(f"the activation {activation!r}", "a layer with plain arguments, such as nn.LeakyReLU(0.1)")
    for row in rows_of(config):
        _check_row(row)
        if row[2] == "TorchVision":
            _drop_pretrained_weights(row)
    return config


def _check_is_data(value: Any) -> None:
    if isinstance(value, dict):
        _check_is_data(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            _check_is_data(item)
    elif not isinstance(value, str | int | float | None):
        _refuse(f"a {type(value).__name__}", "numbers, text and lists")


def _check_row(row: Any) -> None:
    if not (isinstance(row, list | tuple) and len(row) == 4 and isinstance(row[3], list)):
        _refuse(f"the row {row!r}", "[from, repeats, layer, [arguments]]")
    name, arguments = row[2:]
    if name not in BLOCK_NAMES and not _is_layer_name(name):
        _refuse(f"the layer {name!r}", "a layer of PyTorch, of Ultralytics or of ours")
    for argument in arguments:
        if isinstance(argument, str) and not _is_safe_to_evaluate(argument):
            _refuse(f"the argument {argument!r}", "a number, a word or a list")


def _is_safe_to_evaluate(text: str) -> bool:
    is_word = WORD.fullmatch(text) is not None and "__" not in text
    return is_word or _is_literal(text) or _is_layer_call(text)


def _is_layer_name(name: Any) -> bool:
    if not isinstance(name, str):
        return False
    prefix = next(prefix for prefix in NAMESPACES if name.startswith(prefix))
    found: Any = NAMESPACES[prefix].get(name.removeprefix(prefix))
    # A whole model is no layer: it would build a YAML of its own, unchecked.
    return is_layer_class(found) and not issubclass(found, BaseModel)


def _is_layer_call(text: Any) -> bool:
    """Whether evaluating the text would only construct one layer from literal arguments."""
    try:
        call = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, AttributeError):
        return False
    if not isinstance(call, ast.Call):
        return False
    name = ast.unparse(call.func)
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return name != "TorchVision" and _is_layer_name(name) and all(map(_is_literal, arguments))


def _is_literal(source: str | ast.expr) -> bool:
    try:
        ast.literal_eval(source)
    except (SyntaxError, ValueError, TypeError):
        return False
    return True


def _drop_pretrained_weights(row: Row) -> None:
    """The row is [channels, model, weights, ...]. The checkpoint has the weights, so nothing need be downloaded."""
    arguments = row[3]
    if len(arguments) < 2 or arguments[1] not in torchvision.models.list_models(torchvision.models):
        # Its detectors and segmenters download a backbone whatever the row says.
        _refuse(f"the row {row!r}", "one of torchvision's classifiers")
    arguments[2:3] = [None]  # a slice, since the row may end before its weights


def _refuse(found: str, expected: str) -> NoReturn:
    raise DeployError(
        f"The checkpoint's model YAML holds {found:.200}; expected {expected}. Building it could run code, so it was "
        "not run. Do not trust the file, or train from a model YAML that you have read."
    )
