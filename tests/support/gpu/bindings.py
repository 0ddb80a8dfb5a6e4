"""NVIDIA's real Python bindings, and holding a stand-in to what they document.

`python -m tests.support.gpu.bindings` downloads those of native TensorRT and of CUDA 12 into the virtual environment.
TensorRT's import against empty libraries, which gives real classes, enums and signatures, though nothing can run.
"""

import ctypes
import importlib
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

FOLDER = Path(sys.prefix, "nvidia-bindings")
PACKAGES = {
    "8.6": "tensorrt-bindings==8.6.1",
    "10.3": "tensorrt-cu12-bindings==10.3.0",
    "10.16": "tensorrt-cu12-bindings==10.16.1.11",
    "11": "tensorrt-cu13-bindings==11.4.0.106",
    "cuda12": "cuda-bindings>=12.8,<13",
}


@cache
def real_rtx():
    return importlib.import_module("tensorrt_rtx_bindings")


@cache
def real_native(folder):
    for library in sorted(folder.glob("libnv*")):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    sys.path.append(str(folder))
    return importlib.import_module("tensorrt_bindings")


class Checked:
    """Has only the attributes that the real class of its name has, and takes only the arguments documented there."""

    def __init__(self, trt):
        vars(self).update(_trt=trt, _real=getattr(trt, type(self).__name__))

    def __getattribute__(self, name):
        if name.startswith("_"):
            return object.__getattribute__(self, name)
        real, found = getattr(self._real, name), object.__getattribute__(self, name)
        if isinstance(real, property):
            return found

        def call(*arguments, **keywords):
            if not any(_fits(one, arguments, keywords, self._trt) for one in _signatures(name, real.__doc__)):
                raise TypeError(f"{name}{arguments} {keywords} fits no signature of {real.__doc__}")
            return found(*arguments, **keywords)

        return call

    def __setattr__(self, name, value):
        if not name.startswith("_") and getattr(self._real, name).fset is None:
            raise AttributeError(f"{name} is read-only")
        vars(self)[name] = value


@cache
def _signatures(name, documentation):
    """For each overload, its parameters as (name, type, default)."""
    overloads = re.findall(rf"{name}\(self: [\w.]+(.*?)\) ->", documentation)
    return [re.findall(r", (\w+): (.+?)( = .+?)?(?=, \w+: |$)", text) for text in overloads]


def _fits(parameters, arguments, keywords, trt):
    given = {name: value for (name, _, _), value in zip(parameters, arguments, strict=False)} | keywords
    if len(given) != len(arguments) + len(keywords) or not set(given) <= {name for name, _, _ in parameters}:
        return False
    return all(_is_a(given[name], kind, trt) if name in given else default for name, kind, default in parameters)


def _is_a(value, kind, trt):
    name = re.split(r"[.:]", kind.partition(" | ")[0])[-1]
    plain = {"int": int, "SupportsInt": int, "bool": bool, "str": str, "tuple": tuple, "list": list}
    if name in plain:
        return isinstance(value, plain[name])
    if name.lower() == "buffer":
        return isinstance(value, bytes | bytearray | memoryview)
    if name == "Dims":
        return isinstance(value, tuple | list | trt.Dims)
    return isinstance(value, getattr(trt, name, ())) or type(value).__name__ == name


def download(names):
    for name in names:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target", FOLDER / name]
        subprocess.run([*pip, PACKAGES[name]], check=True)
        for extension in (FOLDER / name).glob("tensorrt_bindings/tensorrt.so"):
            _write_empty_libraries(extension, FOLDER / name)


def _write_empty_libraries(extension, folder):
    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", extension], text=True)
    symbols = [name for name in re.findall(r" U (\w+)$", undefined, re.M) if re.search("nv|infer|plugin", name, re.I)]
    source = "".join(f"void* {name}(void) {{ return 0; }}\n" for name in symbols if not name.startswith(("Py", "_Py")))
    needed = re.findall(r"\[(libnv\S+)\]", subprocess.check_output(["readelf", "-d", extension], text=True))
    for library in needed:
        compile_c = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library}", "-x", "c", "-", "-o", folder / library]
        subprocess.run(compile_c, input=source, text=True, check=True)


if __name__ == "__main__":
    download(sys.argv[1:] or PACKAGES)
