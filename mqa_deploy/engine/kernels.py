"""What a built TensorRT engine really runs."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

# How listings name a type, across versions -> (our name, bytes)
TYPES = {"int8": ("int8", 1), "half": ("fp16", 2), "fp16": ("fp16", 2), "float": ("fp32", 4), "fp32": ("fp32", 4)}
NOT_KERNELS = ("signal", "wait", "shape_call", "noop", "constant")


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


def from_build_log(listing: str) -> list[list[Kernel]]:
    """Kernels for each profile, from the "Layers:" message of a detailed TensorRT-RTX build."""
    profiles: dict[str, list[Kernel]] = {}
    for line in listing.splitlines():
        fields = re.match(r"Name: (.*?), LayerType: (\w+), Inputs: (.*?)(?:, Constants: (.*?))?, Outputs: (.*)", line)
        if fields and fields[2].lower() not in NOT_KERNELS:
            inputs, weights, outputs = (
                [
                    (dims.split(","), dtype)
                    for dims, dtype in re.findall(r"Dimensions: \[(.*?)\].*?Datatype: (\w+)", part)
                ]
                for part in (fields[3], fields[4] or "", fields[5])
            )
            profile = re.search(r"_myl(\d+)_\d+$", fields[1])
            kernel = _kernel(fields[1], fields[2], line, inputs, weights + outputs)
            profiles.setdefault(profile[1] if profile else "0", []).append(kernel)
    return list(profiles.values())


def from_inspector(information: str) -> list[list[Kernel]]:
    """Kernels for each profile, from an engine inspector's JSON."""
    profiles: dict[str, list[Kernel]] = {}
    for layer in json.loads(information)["Layers"]:
        if isinstance(layer, dict) and layer.get("LayerType", "").lower() not in NOT_KERNELS:
            inputs, outputs = (
                [
                    (one["Dimensions"], one.get("Format/Datatype") or one.get("Datatype", ""))
                    for one in layer.get(side, [])
                ]
                for side in ("Inputs", "Outputs")
            )
            profile = re.search(r"\[profile (\d+)\]", layer["Name"])
            kernel = _kernel(layer["Name"], layer["LayerType"], layer.get("Metadata", ""), inputs, outputs)
            profiles.setdefault(profile[1] if profile else "0", []).append(kernel)
    return list(profiles.values())


def share_in(precision: str, kernels: list[Kernel], shares: dict[str, float]) -> float:
    """How much of the convolutions' arithmetic, given by node in `shares`, is done by kernels of `precision`."""
    # A convolution's name also labels the copies around it, so only kernels that multiply are asked.
    computing = [kernel for kernel in kernels if kernel.kind != "kgen" and "reformat" not in kernel.kind.lower()]
    matching = [kernel for kernel in computing if kernel.precision == precision]

    def work(group: list[Kernel]) -> float:
        return sum(shares.get(node, 0.0) for node in {node for kernel in group for node in kernel.nodes})

    # Some versions name few nodes or none. Then the named ones, or the count of kernels, stand for the rest.
    return work(matching) / work(kernels) if work(kernels) else len(matching) / max(len(computing), 1)


def _kernel(
    name: str, kind: str, metadata: str, inputs: list[tuple[Any, str]], others: list[tuple[Any, str]]
) -> Kernel:
    precisions = {_type(text)[0] for _, text in inputs if "uint8" not in text.lower()}
    precision = next((one for one in ("int8", "fp16", "fp32") if one in precisions), "other")
    moved = sum(math.prod(max(int(dim or 1), 0) for dim in dims) * _type(text)[1] for dims, text in inputs + others)
    # Where a listing has no metadata, a fused layer's name joins those of its nodes.
    nodes = re.findall(r"\[ONNX Layer: (.*?)(?: \[profile \d+\])?\]", metadata) or re.split(
        r" \+ | \|\| ", re.sub(r" \[profile \d+\]", "", name)
    )
    return Kernel(name, kind, precision, tuple(nodes), moved)


def _type(text: str) -> tuple[str, int]:
    return next((found for word, found in TYPES.items() if word in text.lower()), ("other", 4))
