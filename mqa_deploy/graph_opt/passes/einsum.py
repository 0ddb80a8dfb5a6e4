"""Write a two-operand Einsum as a MatMul, so that attention has one spelling less.

Before: Einsum("bhid,bjd->bhij", q, k)
After:  MatMul(view of q, view of k), viewed as the result
"""

import onnx_ir as ir

from mqa_deploy.graph_opt.analysis.dims import product
from mqa_deploy.graph_opt.editor import Editor, Pass
from mqa_deploy.graph_opt.nodes import Declined, attribute, operands


def _rewrite(editor: Editor, node: ir.Node) -> bool:
    inputs = operands(node)
    terms, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    if len(inputs) != 2 or not arrow:
        raise Declined("only explicit equations with two operands are rewritten")
    left, right = (
        _name_ellipsis(term, len(editor.shape(value))) for term, value in zip(terms.split(","), inputs, strict=True)
    )
    result = _name_ellipsis(result, len(editor.shape(node.outputs[0])))
    summed = [letter for letter in dict.fromkeys(left + right) if letter not in result]
    rows, columns = [c for c in result if c not in right], [c for c in result if c not in left]
    is_product = summed and all(c in left and c in right for c in summed) and rows and columns
    if not is_product or any(len(set(term)) != len(term) for term in (left, right)):
        raise Declined("it is not a matrix product")
    # Further free axes become batch axes that the other operand broadcasts, as with shared keys.
    batch = [letter for letter in result if letter not in (rows[-1], columns[-1])]

    def arrange(value: ir.Value, term: str, groups: list[list[str]]) -> ir.Value:
        size = dict(zip(term, editor.shape(value), strict=True))
        value = editor.transpose(value, [term.index(c) for group in groups for c in group if c in term])
        return editor.reshape(value, [product(size.get(c, 1) for c in group) for group in groups])

    if any(editor.shape(inputs[0])[left.index(c)] != editor.shape(inputs[1])[right.index(c)] for c in summed):
        raise Declined("a summed axis is broadcast")
    singles = [[letter] for letter in batch]
    a = arrange(inputs[0], left, [*singles, rows[-1:], summed])
    b = arrange(inputs[1], right, [*singles, summed, columns[-1:]])
    order = [*batch, rows[-1], columns[-1]]
    editor.replace(node.outputs[0], editor.transpose(editor.op("MatMul", a, b), [order.index(c) for c in result]))
    return True


def _name_ellipsis(term: str, rank: int) -> str:
    """Digits stand for the axes under "...", counted from the right as broadcasting does."""
    return term.replace("...", "".join(map(str, reversed(range(rank - len(term) + 3)))))


PASS = Pass("einsum to matmul", {"Einsum"}, _rewrite)
