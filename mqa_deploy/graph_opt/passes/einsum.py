"""Write an Einsum as a MatMul, so that the other passes have one form of attention fewer to recognise.

Before: Einsum("bhid,bjd->bhij", q, k)
After:  MatMul(view of q, view of k), transposed to the result's order

Preconditions:
- The equation has two operands and an explicit result.
- It is a matrix product: the operands share every summed axis, at equal sizes, and each has an axis of its own.
- No operand repeats a letter.
"""

from typing import NamedTuple

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import Dim, Shape, product
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.movement import Movement
from mqa_deploy.graph_opt.nodes import Declined, attribute, operands


class MatrixProduct(NamedTuple):
    left: Movement
    right: Movement
    result_order: list[int]
    """The permutation from the MatMul's axes to the Einsum's."""
    output: ir.Value


class _Operand(NamedTuple):
    value: ir.Value
    letters: str
    shape: Shape

    def size_of(self, letter: str) -> Dim:
        """An axis that this operand lacks has size 1, so that it broadcasts."""
        return self.shape[self.letters.index(letter)] if letter in self.letters else 1

    def arranged(self, groups: list[str]) -> Movement:
        """The operand with one axis for each group of letters."""
        perm = [self.letters.index(letter) for letter in "".join(groups) if letter in self.letters]
        shape = [product(map(self.size_of, group)) for group in groups]
        return Movement(self.value, self.shape).transpose(perm).reshape(shape)


def match(editor: Editor, node: ir.Node) -> MatrixProduct:
    left, right, result = _parse(editor, node)
    summed = "".join(letter for letter in dict.fromkeys(left.letters + right.letters) if letter not in result)
    left_only = [letter for letter in result if letter not in right.letters]
    right_only = [letter for letter in result if letter not in left.letters]
    both_have_summed_axes = all(letter in left.letters and letter in right.letters for letter in summed)
    repeats_a_letter = any(len(set(letters)) != len(letters) for letters in (left.letters, right.letters))
    if not (summed and left_only and right_only and both_have_summed_axes) or repeats_a_letter:
        raise Declined("it is not a matrix product")
    if any(left.size_of(letter) != right.size_of(letter) for letter in summed):
        raise Declined("a summed axis is broadcast")

    rows = left_only[-1]
    columns = right_only[-1]
    # Every other axis becomes a batch axis. An operand that lacks one broadcasts, as shared keys do over the heads.
    batch = [letter for letter in result if letter not in (rows, columns)]
    product_axes = [*batch, rows, columns]
    return MatrixProduct(
        left.arranged([*batch, rows, summed]),
        right.arranged([*batch, summed, columns]),
        [product_axes.index(letter) for letter in result],
        node.outputs[0],
    )


def _parse(editor: Editor, node: ir.Node) -> tuple[_Operand, _Operand, str]:
    """The two operands and the letters of the result."""
    terms, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    if len(operands(node)) != 2 or not arrow:
        raise Declined("only explicit equations with two operands are rewritten")
    left, right = (
        _Operand(value, _name_every_axis(term, editor.shape(value)), editor.shape(value))
        for term, value in zip(terms.split(","), operands(node), strict=True)
    )
    return left, right, _name_every_axis(result, editor.shape(node.outputs[0]))


def _name_every_axis(term: str, shape: Shape) -> str:
    """Digits stand for the axes under "...", counted from the right as broadcasting does: "...ij" may be "10ij"."""
    unnamed = len(shape) - len(term.replace("...", ""))
    return term.replace("...", "".join(str(digit) for digit in reversed(range(unnamed))))


def rewrite(editor: Editor, found: MatrixProduct) -> None:
    result = editor.op("MatMul", found.left.build(editor), found.right.build(editor))
    editor.replace(found.output, editor.transpose(result, found.result_order))


PASS = Pass("einsum to matmul", {"Einsum"}, match, rewrite)
