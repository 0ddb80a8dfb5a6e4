"""Images as they come. Faults 19 and 20."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from mqa_deploy import DeployError, Detector
from mqa_deploy.demo import ONNX
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.runtime.media.images import image_size, load_image
from mqa_deploy.runtime.media.sources import find_files
from tests.support.compare import assert_identical

BGR = draw_scene(np.random.default_rng(0), 240, 320).image
GREY = cv2.cvtColor(BGR, cv2.COLOR_BGR2GRAY)


@pytest.fixture(scope="module")
def detect():
    with Detector(ONNX) as detector:
        assert len(detector(BGR))
        yield detector


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def with_alpha(array):
    return np.dstack([array, np.full(array.shape[:2], 200, array.dtype)])


FORMS = {
    "read-only": read_only,
    "fortran order": np.asfortranarray,
    "negative strides": lambda image: image[::-1, ::-1].copy()[::-1, ::-1],
    "a crop": lambda image: np.pad(image, [(3, 3), (5, 5), (0, 0)][: image.ndim])[3:-3, 5:-5],
    "alpha": with_alpha,
    "16 bits": lambda image: image.astype(np.uint16) * 257,
    "big-endian 16 bits": lambda image: (image.astype(np.uint16) * 257).astype(">u2"),
    "png bytes": lambda image: cv2.imencode(".png", image)[1].tobytes(),
    "16-bit png": lambda image: cv2.imencode(".png", image.astype(np.uint16) * 257)[1].tobytes(),
    "PIL": lambda image: Image.open(io.BytesIO(cv2.imencode(".png", image)[1])),
    "16-bit PIL": lambda image: Image.open(io.BytesIO(cv2.imencode(".png", image.astype(np.uint16) * 257)[1])),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_images_result(detect, form):
    assert_identical(detect(FORMS[form](BGR)), detect(BGR))
    assert_identical(detect(FORMS[form](GREY)), detect(np.dstack([GREY] * 3)))


def test_rgb_is_said_explicitly_and_concerns_arrays_only(detect):
    with Detector(ONNX, rgb=True) as detect_rgb:
        for source in (BGR[..., ::-1], with_alpha(BGR[..., ::-1]), FORMS["PIL"](BGR), FORMS["png bytes"](BGR)):
            assert_identical(detect_rgb(source), detect(BGR))


@pytest.mark.parametrize("suffix", ["JPG", "avif", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_by_every_route(detect, tmp_path, orientation, suffix):
    if f".{suffix.lower()}" not in Image.registered_extensions():
        pytest.skip("needs a Pillow that knows this format")
    exif, path = Image.Exif(), tmp_path / f"照片 1.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(BGR[..., ::-1]).save(path, exif=exif.tobytes())
    upright = np.asarray(ImageOps.exif_transpose(Image.open(path)))[..., ::-1]
    routes = [detect(one) for one in (path, str(path), path.read_bytes(), Image.open(path))]
    for found in routes + detect([path]) + detect(tmp_path) + detect(str(tmp_path / f"*.{suffix}")):
        assert_identical(found, detect(upright))
    assert image_size(path) == upright.shape[:2] == ((320, 240) if orientation > 4 else (240, 320))


@pytest.mark.parametrize("options", [(), (cv2.IMWRITE_JPEG_RST_INTERVAL, 4), (cv2.IMWRITE_JPEG_QUALITY, 30)])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(options):
    whole = cv2.imencode(".jpg", BGR, options)[1].tobytes()
    for cut in (1, 2):
        assert np.array_equal(load_image(whole[:-cut]), load_image(whole))
    assert np.array_equal(load_image(whole + b"a motion photo's video"), load_image(whole))
    for cut in range(200, 300):
        with pytest.raises(DeployError, match="damaged"):
            load_image(whole[:-cut])


def test_public_sample_files_by_every_route(shared):
    files = find_files(shared / "data" / "formats")
    assert len(files) == 64
    for path in files:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            wide = upright.mode.startswith("I")
            clean = (
                np.dstack([np.asarray(upright) >> 8] * 3) if wide else np.asarray(upright.convert("RGBA"))[..., 2::-1]
            )
        for source in (path, path.read_bytes(), Image.open(path)):
            # Libraries round 16 bits, and convert CMYK, each in their own way.
            assert np.abs(load_image(source, bits=16).astype(int) - clean).max() <= 2, path


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (BGR / 255, "float64.*range"),
        (BGR.astype(np.int64), "int64"),
        (BGR.transpose(2, 0, 1), "channels-first"),
        (BGR[None], "as a list"),
        (BGR[:0], "0 pixels"),
        (None, "cv2.imread"),
        (b"not an image", "not an image"),
        (cv2.imencode(".jpg", BGR)[1].tobytes()[:4000], "damaged"),
        (cv2.imencode(".png", BGR)[1].tobytes()[:4000], "damaged"),
        ("absent.jpg", "does not exist"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)), "160,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_broken_gets_its_cause(detect, source, cause):
    with pytest.raises(DeployError, match=cause):
        detect(source)


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_an_outsize_image_is_refused_from_its_header(side, monkeypatch):
    data = bytearray(cv2.imencode(".png", BGR)[1])
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(DeployError, match="160,000,000"):
        load_image(bytes(data))


def test_folders_are_searched_as_people_expect(tmp_path):
    for name in ("b.PNG", "a [1].jpg", "sub/c.Jpeg", "._a.jpg", ".cache/d.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [path.name for path in find_files(tmp_path)] == ["a [1].jpg", "b.PNG", "c.Jpeg"]
    assert find_files(tmp_path / "a [1].jpg") == [tmp_path / "a [1].jpg"]
