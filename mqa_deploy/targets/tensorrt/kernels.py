"""What a built TensorRT engine really runs."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

# How listings name a type, across versions -> (our name, bytes)
TYPES = {"int8": ("int8", 1), "half": ("fp16", 2), "fp16": ("fp16", 2), "float": ("fp32", 4), "fp32": ("fp32", 4)}
NOT_KERNELS = ("shapehosttodevice", "signal", "wait", "shape_call", "noop", "constant")

ListedTensor = tuple[list[Any], str]
"""Its dimensions and its type, in the listing's own words."""


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str
    precision: str
    """The narrowest type among its inputs: "int8", "fp16", "fp32" or "other"."""
    nodes: tuple[str, ...]
    """The ONNX nodes that it stands for."""
    bytes_moved: int
    """Inputs, weights and outputs, each counted once. 0 for a tensor of varying shape."""

    @property
    def is_attention(self) -> bool:
        return "_mha" in self.name.lower()

    @property
    def is_on_dla(self) -> bool:
        return self.kind.lower() == "dla"

    @property
    def multiplies(self) -> bool:
        """False for copies and for generated pointwise code, which a convolution's name can label too."""
        return self.kind != "kgen" and "reformat" not in self.kind.lower()


def from_build_log(listing: str) -> list[list[Kernel]]:
    """Kernels for each profile, from the "Layers:" message of a detailed TensorRT-RTX build."""
    described = []
    for line in listing.splitlines():
        fields = re.match(r"Name: (.*?), LayerType: (\w+), Inputs: (.*?)(?:, Constants: (.*?))?, Outputs: (.*)", line)
        if fields and fields[2].lower() not in NOT_KERNELS:
            name, kind, inputs, weights, outputs = fields.groups(default="")
            others = _tensors_in_log(weights) + _tensors_in_log(outputs)
            described.append((_kernel(name, kind, line, _tensors_in_log(inputs), others), line))
    return _by_profile(described)


def from_inspector(information: str) -> list[list[Kernel]]:
    """Kernels for each profile, from an engine inspector's JSON."""
    described = []
    for layer in json.loads(information, strict=False)["Layers"]:
        if isinstance(layer, dict) and layer.get("LayerType", "").lower() not in NOT_KERNELS:
            inputs, outputs = _tensors_in_json(layer.get("Inputs", [])), _tensors_in_json(layer.get("Outputs", []))
            kernel = _kernel(layer["Name"], layer["LayerType"], layer.get("Metadata", ""), inputs, outputs)
            described.append((kernel, json.dumps(layer)))
    return _by_profile(described)


def _tensors_in_log(text: str) -> list[ListedTensor]:
    return [(dims.split(","), dtype) for dims, dtype in re.findall(r"Dimensions: \[(.*?)\].*?Datatype: (\w+)", text)]


def _tensors_in_json(entries: list[dict[str, Any]]) -> list[ListedTensor]:
    return [(entry["Dimensions"], entry.get("Format/Datatype") or entry.get("Datatype", "")) for entry in entries]


def _by_profile(described: list[tuple[Kernel, str]]) -> list[list[Kernel]]:
    """Splits a listing, which goes profile by profile. Each kernel comes with all the text that describes it.

    From the second profile on, most names end in "[profile N]". Kernels that TensorRT's compiler generated end in
    "_mylK_I" instead, where K numbers a compiled region and not a profile. A region belongs to the profile that any of
    its tensors names, or else starts a new one if it computes a node again.
    """
    profiles: dict[int, list[Kernel]] = {}
    current = 0
    for region, members in groupby(described, key=lambda pair: _region_of(pair[0]) or id(pair)):
        kernels, texts = zip(*members, strict=True)
        marks = [int(number) for number in re.findall(r"\[profile (\d+)\]", " ".join(texts))]
        if marks:
            current = max(current, *marks)
        elif isinstance(region, str) and _nodes_computed(kernels) & _nodes_computed(profiles.get(current, [])):
            current += 1
        profiles.setdefault(current, []).extend(kernels)
    return [kernels for kernels in profiles.values() if any(kernel.multiplies for kernel in kernels)]


def _region_of(kernel: Kernel) -> str | None:
    found = re.search(r"_myl(\d+)_\d+$", kernel.name)
    return found[1] if found else None


def _nodes_computed(kernels: Iterable[Kernel]) -> set[str]:
    return {node for kernel in kernels if kernel.multiplies for node in kernel.nodes}


def share_in(precision: str, kernels: list[Kernel], shares: dict[str, float]) -> float:
    """How much of the convolutions' arithmetic, given by node in `shares`, is done by kernels of `precision`."""
    computing = [kernel for kernel in kernels if kernel.multiplies]
    matching = [kernel for kernel in computing if kernel.precision == precision]

    def work(group: list[Kernel]) -> float:
        return sum(shares.get(node, 0.0) for node in {node for kernel in group for node in kernel.nodes})

    # Some versions name few nodes or none. Then the named ones, or the count of kernels, stand for the rest.
    return work(matching) / work(kernels) if work(kernels) else len(matching) / max(len(computing), 1)


def _kernel(name: str, kind: str, metadata: str, inputs: list[ListedTensor], others: list[ListedTensor]) -> Kernel:
    precisions = {_type(text)[0] for _, text in inputs if "uint8" not in text.lower()}
    precision = next((one for one in ("int8", "fp16", "fp32") if one in precisions), "other")
    moved = sum(math.prod(max(int(dim or 1), 0) for dim in dims) * _type(text)[1] for dims, text in inputs + others)
    return Kernel(name, kind, precision, _onnx_nodes(name, metadata), moved)


def _onnx_nodes(name: str, metadata: str) -> tuple[str, ...]:
    if nodes := re.findall(r"\[ONNX Layer: (.*?)(?: \[profile \d+\])?\]", metadata):
        return tuple(nodes)
    # Where a listing has no metadata, a fused layer's name joins those of its nodes.
    joined_names = re.sub(r" \[profile \d+\]|_myl\d+_\d+$", "", name)
    return tuple(re.split(r" \+ | \|\| ", joined_names))


def _type(text: str) -> tuple[str, int]:
    return next((found for word, found in TYPES.items() if word in text.lower()), ("other", 4))
