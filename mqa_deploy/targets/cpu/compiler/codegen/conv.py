"""The convolution kernel. It works on a tile of pixels by output channels, whose sums stay in registers."""

import math
from typing import NamedTuple

import numpy as np

from mqa_deploy.targets.cpu.compiler.codegen.finish import Sums, finish_span
from mqa_deploy.targets.cpu.compiler.codegen.kernel import KernelCode, Patch, spans
from mqa_deploy.targets.cpu.compiler.codegen.products import WORD, accumulate, safe_depth, tile_sums
from mqa_deploy.targets.cpu.compiler.codegen.values import Value, Variable
from mqa_deploy.targets.cpu.compiler.instruction_sets import InstructionSet
from mqa_deploy.targets.cpu.compiler.layout import SPAN
from mqa_deploy.targets.cpu.compiler.program import Conv

# These divide a span.
TILE_WIDTHS = (10, 5, 4)


class Tile(NamedTuple):
    pixels: int
    vectors: int
    outputs: int


class Term(NamedTuple):
    """One source's share of the sum, with its weights as [outputs, height, width, words, numbers in a word]."""

    source: int
    words: np.ndarray


def choose_tile(isa: InstructionSet, outputs: int) -> Tile:
    needed = math.ceil(outputs / isa.lanes)
    vectors = max(count for count in range(1, isa.weight_vectors + 1) if needed % count == 0)
    pixels = next(width for width in TILE_WIDTHS if width * vectors <= isa.accumulators)
    return Tile(pixels, vectors, vectors * isa.lanes)


def write_conv(code: KernelCode, step: Conv) -> None:
    format, tile = code.format_of(step.sources[0]), choose_tile(code.isa, step.channels)
    weights = step.weights.read(code.data)
    terms, depth = _terms(code.isa, step, weights)
    packed = _pack(terms, tile)
    zero = format.zero - 128 if format.dtype == "uint8" and code.isa.has_signed_bytes else format.zero
    pitch = len(packed) * tile.outputs
    excess = zero * weights.sum(axis=(1, 2, 3), dtype=np.float64)
    sums = Sums(code.scratch(SPAN * pitch * WORD), pitch, step.channels, format.dtype != "float32", excess)
    all_weights = code.constant(packed)

    with spans(code, step) as span:
        patches = [Patch(code, f"source{index}", step.window, span) for index in range(len(step.sources))]
        with code.loop(len(packed)) as block, code.loop(span.length, tile.pixels) as first_pixel:
            corner = sums.start.at((first_pixel * pitch + block * tile.outputs) * WORD)
            places = [
                [corner.at((pixel * pitch + index * code.isa.lanes) * WORD) for index in range(tile.vectors)]
                for pixel in range(tile.pixels)
            ]
            next_weights = Variable(all_weights.at(block * packed[0].nbytes))
            with tile_sums(code, format.dtype, depth, places) as totals:
                for term in terms:
                    _add_term(code, step, patches[term.source], first_pixel, term, depth, totals, next_weights)
        finish_span(code, step, sums, span)


def _add_term(
    code: KernelCode,
    step: Conv,
    patch: Patch,
    first_pixel: Value,
    term: Term,
    depth: int,
    totals: list[list[Variable]],
    next_weights: Variable,
) -> None:
    window, dtype = step.window, code.format_of(step.sources[0]).dtype
    distances = [pixel * window.stride[1] for pixel in range(len(totals))]
    with code.loop(window.size[0]) as down, code.loop(window.size[1]) as across:
        pixels = list(patch.pixels(down, first_pixel * window.stride[1] + across * window.dilation[1], distances))
        for first_word, words in code.chunks(term.words.shape[3], depth):
            accumulate(
                code, dtype, totals, [pixel.at(first_word * WORD) for pixel in pixels], next_weights.value, words
            )
            next_weights.value = next_weights.value.at(words * len(totals[0]) * code.isa.lanes * WORD)


def _terms(isa: InstructionSet, step: Conv, weights: np.ndarray) -> tuple[list[Term], int]:
    """Also returns how many words to take at once."""
    in_a_word = WORD // weights.itemsize
    edges = np.cumsum([source.channels for source in step.sources])[:-1]
    terms = []
    for index, own in enumerate(np.split(weights, edges, axis=3)):
        padded = np.pad(own, [(0, 0)] * 3 + [(0, -own.shape[3] % in_a_word)])
        terms.append(Term(index, padded.reshape(*own.shape[:3], -1, in_a_word)))
    if depth := safe_depth(isa, [term.words for term in terms]):
        return terms, min(depth, max(term.words.shape[3] for term in terms))
    # Weights that were rounded for a CPU with a dot instruction are applied in two halves, which is slower but exact.
    return [Term(index, half) for index, words in terms for half in (words // 2, words - words // 2)], 1


def _pack(terms: list[Term], tile: Tile) -> np.ndarray:
    """[blocks of outputs, words, outputs of a block, numbers in a word]: the order in which the kernel reads them."""
    by_output = np.concatenate([words.reshape(len(words), -1, words.shape[4]) for _, words in terms], axis=1)
    padded = np.pad(by_output, [(0, -len(by_output) % tile.outputs), (0, 0), (0, 0)])
    return np.ascontiguousarray(padded.reshape(-1, tile.outputs, *padded.shape[1:]).transpose(0, 2, 1, 3))
