"""Where each buffer lies in one block of memory, on one canvas. Buffers that are never alive together share space.

The block starts with what no run changes: the threshold, a blank pixel for each zero point, and the constants.
"""

import math

import numpy as np

from mqa_deploy.targets.cpu.compiler.checks import require
from mqa_deploy.targets.cpu.compiler.layout import CACHE_LINE, OVERREAD, aligned
from mqa_deploy.targets.cpu.compiler.program import Dense, Format, Kernel, Program, Size

# A plan that needs more comes from a damaged file. The n scale needs 4 MB on a 384x640 canvas.
MAX_BYTES = 32 << 30


class Head:
    """The start of the block, which is the same for every canvas."""

    def __init__(self, program: Program, data: bytes) -> None:
        kernels = [step for step in program.steps if isinstance(step, Kernel)]
        views = [view for step in kernels for view in (*step.inputs(), *step.stores)]
        pixel_bytes = aligned(4 * max((view.channels for view in views), default=1) + OVERREAD)
        self._pieces = [np.zeros(CACHE_LINE, np.uint8)]
        self.spare_pixel = self._add(np.zeros(pixel_bytes, np.uint8))
        """Takes the stores that fall outside a map."""
        fills = {_fill_byte(buffer.format) for buffer in program.buffers}
        self._blanks = {fill: self._add(np.full(pixel_bytes, fill, np.uint8)) for fill in sorted(fills)}
        self.constants: dict[int, int] = {}
        """The offset of each constant buffer."""
        for index, buffer in enumerate(program.buffers):
            if buffer.content:
                content = buffer.content.read(data)
                require(
                    (content.dtype, content.size) == (buffer.format.dtype, buffer.elements), "a constant is cut off"
                )
                self.constants[index] = self._add(content.ravel().view(np.uint8))
        self.content = np.concatenate(self._pieces)

    def _add(self, piece: np.ndarray) -> int:
        offset = sum(map(len, self._pieces))
        self._pieces.append(np.pad(piece, (0, aligned(len(piece) + OVERREAD) - len(piece))))
        return offset

    def blank_pixel(self, format: Format) -> int:
        """One whose every channel stands for zero."""
        return self._blanks[_fill_byte(format)]


def _fill_byte(format: Format) -> int:
    return format.zero if format.dtype == "uint8" else 0


class Memory:
    def __init__(self, program: Program, head: Head, sizes: dict[str, int]) -> None:
        self.head, self._program, self._sizes = head, program, sizes
        self.offsets = dict(head.constants)
        self.size = len(head.content)
        placed: list[tuple[int, int, int]] = []
        for index, (born, last_use) in _lifetimes(program).items():
            if index in self.offsets:
                continue
            size = aligned(self.elements(index) * self.format(index).itemsize + OVERREAD)
            placed = sorted(one for one in placed if one[2] >= born)
            offset = _first_gap(placed, len(head.content), size)
            placed.append((offset, offset + size, last_use))
            self.offsets[index], self.size = offset, max(self.size, offset + size)
        require(self.size <= MAX_BYTES, f"it would need {self.size >> 30} GiB of memory")

    def number(self, size: Size) -> int:
        return self._sizes[size] if isinstance(size, str) else size

    def format(self, buffer: int) -> Format:
        return self._program.buffers[buffer].format

    def elements(self, buffer: int) -> int:
        count = self.number(self._program.buffers[buffer].elements)
        require(count > 0, "a buffer is empty")
        return count

    def shape(self, tensor: Dense) -> tuple[int, ...]:
        shape = tuple(map(self.number, tensor.shape))
        fills_buffer = math.prod(shape) == self.elements(tensor.buffer) and min(shape, default=1) > 0
        require(fills_buffer, "a tensor does not fit its buffer")
        return shape

    def array(self, block: np.ndarray, tensor: Dense) -> np.ndarray:
        """The tensor, where it lies in a block."""
        return np.ndarray(self.shape(tensor), self.format(tensor.buffer).dtype, block, self.offsets[tensor.buffer])


def _lifetimes(program: Program) -> dict[int, tuple[int, int]]:
    """The first and last step that uses each buffer, in order of the first."""
    forever = len(program.steps)
    lifetimes = {program.image.buffer: (-1, -1)}
    for number, step in enumerate(program.steps):
        for index in (*step.buffers_written(), *step.buffers_read()):
            born, _ = lifetimes.get(index, (number, number))
            lifetimes[index] = born, number
    # The image stays too, so that it can be run again.
    for tensor in (program.image, *program.outputs.values(), *filter(None, [program.marks])):
        lifetimes[tensor.buffer] = lifetimes[tensor.buffer][0], forever
    return lifetimes


def _first_gap(placed: list[tuple[int, int, int]], offset: int, size: int) -> int:
    for start, end, _ in placed:
        if offset + size <= start:
            break
        offset = max(offset, end)
    return offset
