"""What a trace freezes is found: a branch on the image is refused, and one on a size is run wherever it matters."""

import copy
from contextlib import suppress

import einops
import pytest
import torch

from mqa_deploy import DeployError
from mqa_deploy.export import export
from mqa_deploy.export.coverage import shapes_to_check
from mqa_deploy.export.trace import trace
from mqa_deploy.runtime.tasks.detect import DETECT
from tests.support.checkpoints import user_block, with_user_block
from tests.support.graphs import Net

MANIFEST = DETECT.manifest(("a",), strides=(32,), imgsz=(160, 160), fixed_canvas=False, head="nms", max_batch=6)
USUAL = 10


def traced(function):
    """Traces `function` on NCHW maps at a 32nd of the canvas, here 7x9."""

    def network(_, images):
        maps = function(torch.nn.functional.avg_pool2d(images.float().permute(0, 3, 1, 2), 32))
        return maps.flatten(2), maps.flatten(2) + 1

    return trace(Net(network), MANIFEST, (224, 288))


def written_through_a_view(x):
    level = torch.zeros(2)
    level[0] = x.mean()
    return x * 2 if level.sum() > 1e9 else x


def assertion_caught(x):
    try:
        assert x.mean() < 1e9
    except AssertionError:
        return -x
    return x


def assertion_caught_by_the_caller(x):
    with suppress(ValueError):
        return with_assertions(x)
    return -x


def value_kept_from_an_assertion(x):
    assert (level := x.mean().item()) > 0  # noqa: RUF018
    return x / level


def with_assertions(x):
    assert torch.isfinite(x).all()
    if x.min() < 0:
        raise ValueError("a negative pixel")
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.mean() > 1e9 else x,
        lambda x: x / x.max().item(),
        lambda x: x * [1, 2, 3][x.argmax() % 3],
        lambda x: x + x.mean((0, 2, 3)).tolist()[0],
        lambda x: x + torch.from_numpy(x.numpy()).mean(),
        lambda x: x + torch.tensor([x.mean()]),
        lambda x: x + torch.as_tensor([x.mean()]),
        lambda x: x if torch.equal(x, x.flip(3)) else -x,
        lambda x: x * 2 if len(x[x > 250]) > 10**6 else x,
        lambda x: x * 2 if torch.rand(1) < 1e-9 else x,
        lambda x: x * 2 if x.data.mean() > 1e9 else x,
        lambda x: x * x.new_tensor([x.mean() > 9]),
        lambda x: x * x.new([x.mean()]),
        lambda x: x * torch.asarray([x.mean() > 9]),
        lambda x: x * torch.as_tensor(data=[x.mean()]),
        lambda x: x[:, [x.argmax() % 3, 0]],
        lambda x: x * float(f"{x.mean():.4f}"),
        lambda x: x * len(str(x.mean())),
        lambda x: x + copy.deepcopy(x),
        lambda x: x + torch.from_dlpack(x),
        lambda x: x * float(x.mean().type_as(torch.ones(1))),
        lambda x: x * float(torch.ones(1).expand_as(x[x > 99]).sum()),
        written_through_a_view,
        assertion_caught,
        assertion_caught_by_the_caller,
        value_kept_from_an_assertion,
    ],
)
def test_each_way_to_freeze_the_image_is_seen(function):
    assert {line.file for line in traced(function).froze_data} == {__file__}


@pytest.mark.parametrize(
    "function",
    [
        with_assertions,
        lambda x: torch.where(x.mean() > 9, x * 2, x),
        lambda x: x.reshape(x.shape[0], -1, x.shape[3])[:, : x.shape[2]].unsqueeze(1),
        lambda x: x * int(x.shape[1]) ** -0.5 * float(torch.tensor([2.0]).sum()),
        lambda x: x * float(torch.ones(3).type_as(x).sum()),
        lambda x: x * x.new_tensor([2.0]) * torch.asarray(x),
        lambda x: einops.rearrange(x, "b c h w -> b c w h"),
    ],
)
def test_code_that_freezes_nothing_that_varies_needs_only_the_usual_shapes(function):
    found = traced(function)
    assert not found.froze_data and len(shapes_to_check(MANIFEST, found)) <= USUAL


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: x * 2 if x.shape[2] * x.shape[3] == 6 else x, [(1, 64, 96), (1, 96, 64)]),
        (lambda x: x * 2 if x.shape[2] == 2 and x.shape[3] == 4 else x, [(1, 64, 128)]),
        (lambda x: x * [1, 1, 1, 2, 1, 1, 1, 1][x.shape[2]], [(1, 96, 64)]),
        (lambda x: x * 2 if torch.ones_like(x)[0, 0].sum() == 8 else x, [(1, 64, 128), (1, 128, 64)]),
        (lambda x: x * 2 if x.shape[2] & 4 == 0 else x, [(1, 64, 128), (1, 96, 64)]),
        (lambda x: x * 2 if len(x) == 5 else x, [(5, 32, 160)]),
        (lambda x: x * 2 if x.shape[3] in {2, 4} else x, [(1, 96, 64), (1, 64, 128)]),
        (lambda x: x * {(2, 3): 0.5}.get(x.shape[2:], 1.0), [(1, 64, 96)]),
        (lambda x: x * {(4, 3): 0.5}.get((x.shape[0], x.shape[3]), 1.0), [(4, 64, 96)]),
        (lambda x: x * 2 if str(x.shape[3]) == "3" else x, [(1, 64, 96)]),
        (lambda x: x * 2 if f"{x.shape[2]}x{x.shape[3]}" == "2x3" else x, [(1, 64, 96)]),
        (lambda x: x * 2 if isinstance(x.shape[3], int) and x.shape[3] == 3 else x, [(1, 64, 96), (6, 64, 96)]),
        (lambda x: x * 2 if not torch.jit.is_tracing() and x.shape[3] == 3 else x, [(1, 64, 96)]),
        (lambda x: x * 2 if x.shape[0] > 2 and x.shape[3] == 3 else x, [(3, 64, 96), (3, 160, 96)]),
        (lambda x: x / float(torch.ones(1).expand_as(x[0, 0]).sum()), [(1, 64, 96)]),
        (lambda x: x / float(torch.ones(x.shape).view_as(x).reshape_as(x).sum()), [(1, 64, 96)]),
    ],
)
def test_every_shape_that_takes_another_path_is_checked(function, sizes):
    found = traced(function)
    assert not found.froze_data
    assert set(sizes) <= {shape[:3] for shape in shapes_to_check(MANIFEST, found)}


def test_shapes_that_take_the_traced_path_are_not_all_run():
    found = traced(lambda x: x * 2 if x.shape[2] * x.shape[3] == 6 else x)
    assert (1, 128, 128, 3) not in shapes_to_check(MANIFEST, found)


@pytest.mark.parametrize("imgsz", [None, (64, 96)])
def test_a_branch_that_no_test_image_takes_is_refused(tmp_path, imgsz):
    path, code, _ = with_user_block(tmp_path, user_block("return x * 0.5 if x.abs().max() > 1e6 else x"))
    with pytest.raises(DeployError, match=r"on the image.*Block\.forward, line \d+ of blocks\.py.*torch\.where"):
        export(path, code=[code], imgsz=imgsz)
    assert not path.with_suffix(".onnx").exists()


def test_a_fixed_canvas_is_checked_on_images_that_the_trace_never_saw(tmp_path):
    # A DLPack capsule takes the numbers out of the trace in a way that only the comparison can see.
    path, code, _ = with_user_block(tmp_path, user_block("return x + torch.from_dlpack(torch.to_dlpack(x + 0))"))
    with pytest.raises(DeployError, match=r"does not match PyTorch.*first at model\.8"):
        export(path, code=[code], imgsz=(64, 96))


@pytest.mark.parametrize("file", ["network.py", pytest.param("head.py", marks=pytest.mark.slow)])
def test_a_branch_at_a_canvas_that_only_the_user_asks_for_is_found_in_a_file_of_any_name(tmp_path, file):
    body = "return x * 0.5 if x.shape[2] == 3 and x.shape[3] == 5 else x"
    path, code, _ = with_user_block(tmp_path, user_block(body), file=file)
    with pytest.raises(DeployError, match=r"at 96x160.*varying shapes"):
        export(path, code=[code])


@pytest.mark.parametrize(
    ("condition", "batch"),
    [
        ("isinstance(x.shape[3], int) and x.shape[3] == 3", 1),
        pytest.param("x.shape[3] in {3, 6}", 1, marks=pytest.mark.slow),
        pytest.param("x.shape[0] > 2 and x.shape[3] == 3", 4, marks=pytest.mark.slow),
    ],
)
def test_a_branch_that_the_trace_never_reaches_is_found(tmp_path, condition, batch):
    path, code, _ = with_user_block(tmp_path, user_block(f"return x * 0.5 if {condition} else x"))
    with pytest.raises(DeployError, match=r"does not match PyTorch: at 256x(96|192)"):
        export(path, code=[code], batch=batch)


def test_code_that_fails_only_at_a_canvas_that_no_image_gets_is_exported(tmp_path):
    path, code, _ = with_user_block(tmp_path, user_block("return self.norm(x)", "self.norm = nn.InstanceNorm2d(64)"))
    (note,) = export(path, code=[code]).notes
    assert "PyTorch itself fails" in note and "32x32" in note
