"""Files that hold several pages, and files that only seem to."""

import numpy as np
import pytest
from PIL import Image

from mqa_deploy import DeployError, Detector
from mqa_deploy.demo import ONNX
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.runtime.media.images import image_size, load_image, page_count, read_pages
from tests.support.compare import assert_identical
from tests.support.image_files import tiff

PAGES = [draw_scene(np.random.default_rng(seed), 160, 224).image for seed in range(20, 24)]
PIL_PAGES = [Image.fromarray(page[..., ::-1]) for page in PAGES]
SMALL = PAGES[0][::2, ::2]


def saved(path, **options):
    if path.suffix not in Image.registered_extensions():
        pytest.skip("needs a Pillow that knows this format")
    PIL_PAGES[0].copy().save(path, save_all=True, append_images=[page.copy() for page in PIL_PAGES[1:]], **options)
    return path


def written(path, data):
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {"compression": "tiff_lzw"}),
        ("big.tif", {"big_tiff": True}),
        ("a.png", {}),
        ("a.webp", {"lossless": True}),
        ("a.gif", {}),
        ("a.avif", {"speed": 10}),
    ],
)
def test_every_page_is_read_or_the_file_is_refused(tmp_path, name, options):
    path = saved(tmp_path / name, **options)
    assert page_count(path) == len(PAGES)
    with Image.open(path) as image:
        for index, page in enumerate(pages := list(read_pages(path))):
            image.seek(index)
            assert np.array_equal(page, load_image(image))
    nearest = [np.argmin([np.abs(page.astype(int) - one).mean() for one in PAGES]) for page in pages]
    assert nearest == [0, 1, 2, 3]
    assert [page.shape for page in read_pages(path, 1)] == [(160, 224, 1)] * 4
    for source in (path, path.read_bytes()):
        with pytest.raises(DeployError, match=r"holds 4 pages.*stream"):
            load_image(source)


def test_pages_may_differ_in_size_and_be_deep(tmp_path):
    pages = [PAGES[1], SMALL, PAGES[2]]
    path = written(tmp_path / "a.tif", tiff(*(page.astype(np.uint16) * 4 for page in pages), bits=16))
    assert all(np.array_equal(*pair) for pair in zip(read_pages(path, 3, 10), pages, strict=True))
    with pytest.raises(DeployError, match=r"Page 1 of .*bits=10"):
        list(read_pages(path))


ONE_PAGE = {
    "marked pyramid": tiff(PAGES[0], (SMALL, {254: 1}), (SMALL[::2, ::2], {254: 1})),
    "unmarked pyramid": tiff(PAGES[0], SMALL, tiled=True),
    "thumbnail first": tiff((SMALL, {254: 1}), PAGES[0]),
    "old-style thumbnail": tiff(PAGES[0], (SMALL, {255: 2})),
    "mask": tiff(PAGES[0], (PAGES[1][..., 0], {254: 4})),
    "a directory that links to itself": tiff(PAGES[0])[:-4] + tiff(PAGES[0])[4:8],
}


@pytest.mark.parametrize("form", ONE_PAGE)
def test_auxiliary_images_are_no_pages(tmp_path, form):
    path = written(tmp_path / "a.tif", ONE_PAGE[form])
    assert (page_count(path), image_size(path)) == (1, (160, 224))
    for image in (load_image(path), *read_pages(path)):
        assert np.array_equal(image, PAGES[0])


def test_a_phones_mpo_file_is_one_image(tmp_path):
    path = tmp_path / "a.jpg"
    PIL_PAGES[0].copy().save(path, "MPO", save_all=True, append_images=[PIL_PAGES[1].copy()])
    PIL_PAGES[0].save(tmp_path / "plain.jpg")
    assert page_count(path) == 1
    assert np.array_equal(load_image(path), load_image(tmp_path / "plain.jpg"))


@pytest.mark.filterwarnings("ignore:.*(Corrupt EXIF|Truncated File)")
@pytest.mark.parametrize("cut", [30, 100, 5000])
def test_a_stack_that_is_cut_short_gives_its_whole_pages_and_then_an_error(tmp_path, cut):
    pages = read_pages(written(tmp_path / "a.tif", tiff(*PAGES[:2])[:-cut]))
    assert np.array_equal(next(pages), PAGES[0])
    with pytest.raises(DeployError, match=r"Page 2 of .* damaged"):
        next(pages)


@pytest.mark.parametrize("others", [1, 9])
def test_a_path_or_folder_gives_a_result_for_every_page(tmp_path, others):
    stack = saved(tmp_path / "1.tif")
    singles = [written(tmp_path / f"{2 * index}.tiff", tiff(SMALL)) for index in range(others)]
    with Detector(ONNX) as detect:
        expected = [detect(page) for page in PAGES]
    with Detector(ONNX, rgb=True) as detect:
        in_folder, alone = detect(tmp_path), list(detect.stream(stack, keep_images=True))
    assert [found.path for found in in_folder] == sorted(map(str, singles + [stack] * 4))
    assert [found.page for found in in_folder] == [None, 0, 1, 2, 3] + [None] * (others - 1)
    for index, found in enumerate(alone):
        assert_identical(found, expected[index])
        assert_identical(in_folder[1 + index], expected[index])
        assert np.array_equal(found.image, PAGES[index]) and found.to_dict()["page"] == index


def test_where_one_result_is_due_several_pages_are_refused(tmp_path):
    stack = saved(tmp_path / "a.tif")
    with Detector(ONNX) as detect:
        for images in (stack, [PAGES[0], stack]):
            with pytest.raises(DeployError, match="holds 4 pages"):
                detect(images)


def test_an_unreadable_page_costs_no_other(tmp_path):
    stack, errors = written(tmp_path / "a.tif", tiff(PAGES[0], (PAGES[1], {273: 1 << 30}), PAGES[2])), []
    with Detector(ONNX) as detect:
        assert [found.page for found in detect.stream(stack, on_error=errors.append)] == [0, 2]
    assert [str(error)[:6] for error in errors] == ["Page 2"]
