"""The stored form of a manifest, and the upgrades from older forms. docs/artefacts.md describes it."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, TypeVar

from mqa_deploy.core.build_record import HELD_OUT
from mqa_deploy.core.errors import DeployError, brief
from mqa_deploy.core.extras import require
from mqa_deploy.core.manifest import Manifest

# A new key with a default needs no new version, since readers pass over keys that they do not know.
FORMAT_VERSION = 2
METADATA_KEY = "mqa_deploy"

Fields = dict[str, Any]
Record = TypeVar("Record")


def manifest_to_json(manifest: Manifest) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **asdict(manifest)}, ensure_ascii=False, indent=1)


def manifest_from_json(text: str | bytes, origin: object) -> Manifest:
    """`origin` names the file in an error."""
    with _reporting_damage(origin):
        fields = json.loads(text)
        version = fields["format_version"]
        if version > FORMAT_VERSION:
            raise DeployError(
                f"{origin} has format version {version}; this release reads up to version {FORMAT_VERSION}. "
                "Upgrade mqa-deploy."
            )
        for older in range(version, FORMAT_VERSION):
            fields = UPGRADES[older](fields)
    return read_record(Manifest, fields, origin)


def read_record(kind: type[Record], fields: Fields, origin: object = "the engine") -> Record:
    """Stored values as a dataclass, with their types checked."""
    with _reporting_damage(origin):
        return require("msgspec").convert(fields, kind)


@contextmanager
def _reporting_damage(origin: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DeployError(
            f"The manifest in {origin} is damaged or not ours ({type(error).__name__}: {brief(error)}). "
            "Copy the file again, or make it again."
        ) from error


def _upgrade_from_1(fields: Fields) -> Fields:
    """Version 1 had only detection, and kept all targets' build facts side by side."""
    old = dict(fields.get("build", {}))
    build = {key: old.pop(key) for key in ("onnx", "attention", "fp32_nodes", "target", "library") if key in old}
    build["mqa_deploy"] = old.pop("mqa-deploy", None)
    if int8 := old.pop("int8", None):
        build["int8"] = {
            "share": int8["share"],
            "calibration_images": int8["calibration_pictures"],
            "float_convs": int8["float_convs"],
            "judged_on": {HELD_OUT: {**int8, "images": int8["pictures"]}},
        }
    outputs = [{"name": "boxes", "width": 4}, {"name": "logits", "width": len(fields["names"])}]
    return {**fields, "task": "detect", "outputs": outputs, "build": {**build, "engine": old}}


# Each turns the stored fields of that version into those of the next.
UPGRADES: dict[int, Callable[[Fields], Fields]] = {1: _upgrade_from_1}
