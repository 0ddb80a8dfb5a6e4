"""Which of the model's own Python code is running during a trace."""

import ast
import inspect
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

# These libraries are written to be traced, so we trust what they do differently under a tracer.
TRUSTED_PACKAGES = ("torch", "einops")
Steps = dict[CodeType, list[int]]
"""For each function that ran, the offsets of the bytecode instructions that it executed, in order."""


class SourceLine(NamedTuple):
    file: str
    number: int
    function: str

    @classmethod
    def of(cls, frame: FrameType) -> "SourceLine":
        function = frame.f_code.co_name
        if "self" in frame.f_locals:
            function = f"{type(frame.f_locals['self']).__name__}.{function}"
        return cls(frame.f_code.co_filename, frame.f_lineno, function)

    def __str__(self) -> str:
        place = f"{self.function}, line {self.number} of {Path(self.file).name}"
        code = linecache.getline(self.file, self.number).strip()
        return f"{place} ({code})" if code else place


def calling_line() -> SourceLine:
    """The innermost running line of the model's code."""
    frames = _model_frames()
    if not frames:  # the model consists of PyTorch's layers alone
        return SourceLine("torch", 0, "a layer of PyTorch")
    return SourceLine.of(frames[0])


def is_called_by_trusted_library() -> bool:
    """Whether the innermost code outside this package is PyTorch's or einops'."""
    caller = next(frame for frame in _frames_in_trace() if not _is_exporter(frame))
    return _package_of(caller) in TRUSTED_PACKAGES


def is_in_assertion() -> bool:
    """Whether the running line is the test of an `assert`, or of an `if ...: raise`."""
    line = calling_line()
    for node in _syntax_of(line.file):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)):
            keeps_a_value = any(isinstance(part, ast.NamedExpr) for part in ast.walk(node.test))
            if _spans(node.test, line.number) and not keeps_a_value:
                return True
    return False


def can_catch_errors() -> bool:
    """Whether the model's code could catch an error that is raised now, and so use it as a branch."""
    for frame in _model_frames():
        for node in _syntax_of(frame.f_code.co_filename):
            if any(_spans(statement, frame.f_lineno) for statement in _guarded_statements(node)):
                return True
    return False


@contextmanager
def recording_steps() -> Iterator[Steps]:
    """Record the path that the model's code takes. Lines are too coarse, since `a if b else c` is one line."""
    steps: Steps = defaultdict(list)

    def on_step(frame: FrameType, event: str, _: Any) -> Any:
        steps[frame.f_code].append(frame.f_lasti)
        return on_step

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        if not _is_model_code(frame):
            return None
        frame.f_trace = on_step  # Python 3.13 needs this before the next line
        frame.f_trace_opcodes = True
        return on_step

    # Python 3.12 reports instructions only if some frame asked for them before `settrace`.
    inspect.currentframe().f_trace_opcodes = True  # type: ignore[union-attr]
    debugger = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield steps
    finally:
        sys.settrace(debugger)


def took_the_same_path(first: Steps, second: Steps) -> bool:
    """A function that only one run called is ignored. It is a finaliser, or else its caller's path differs too."""
    return all(first[function] == second[function] for function in first.keys() & second.keys())


def _frames_in_trace() -> Iterator[FrameType]:
    """The call stack from the inside out, as far as the tracer."""
    frame = inspect.currentframe()
    while frame is not None and not _module_of(frame).startswith("torch.jit."):
        yield frame
        frame = frame.f_back


def _model_frames() -> list[FrameType]:
    return [frame for frame in _frames_in_trace() if _is_model_code(frame)]


def _is_model_code(frame: FrameType) -> bool:
    package = _package_of(frame)
    return not (_is_exporter(frame) or package in TRUSTED_PACKAGES or package in sys.stdlib_module_names)


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _package_of(frame: FrameType) -> str:
    return _module_of(frame).partition(".")[0]


def _is_exporter(frame: FrameType) -> bool:
    return _module_of(frame).startswith("mqa_deploy.export.")


def _syntax_of(file: str) -> list[ast.AST]:
    """Every node of the file's syntax tree."""
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:  # the file was edited after it was imported
        return []


def _guarded_statements(node: ast.AST) -> list[ast.stmt]:
    """The body of a `try` or of a `with suppress(...)`. Other nodes guard nothing."""
    if isinstance(node, ast.Try):
        return node.body
    if isinstance(node, ast.With) and any("suppress" in ast.unparse(item) for item in node.items):
        return node.body
    return []


def _spans(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
