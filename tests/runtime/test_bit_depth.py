"""Images of 10 to 16 bits."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from mqa_deploy import DeployError, Detector
from mqa_deploy.demo import ONNX
from mqa_deploy.demo.shapes import draw_scene
from mqa_deploy.runtime.media.images import load_image
from tests.support.compare import assert_identical
from tests.support.image_files import encoded, netpbm, tiff, with_sbit

BGR = draw_scene(np.random.default_rng(7), 144, 208).image
GREY = cv2.cvtColor(BGR, cv2.COLOR_BGR2GRAY)


def deepened(image, bits):
    """As a camera gives it, with noise in the added bits."""
    noise = np.random.default_rng(bits).integers(0, 1 << (bits - 8), image.shape, np.uint16)
    return image.astype(np.uint16) << (bits - 8) | noise


def routes(data, folder):
    (folder / "image").write_bytes(data)
    try:
        return [data, folder / "image", Image.open(io.BytesIO(data)), Image.open(folder / "image")]
    except (OSError, ImportError):  # Pillow opens few packed TIFFs; Ultralytics then imports a HEIF plugin
        return [data, folder / "image"]


STATED = {
    "sBIT": lambda samples, bits: with_sbit(encoded(".png", samples), bits),
    "sBIT, stretched": lambda samples, bits: with_sbit(encoded(".png", samples << (16 - bits)), bits),
    "maxval": lambda samples, bits: netpbm(samples, (1 << bits) - 1),
    "BitsPerSample": lambda samples, bits: tiff(samples, bits=bits),
    "MaxSampleValue": lambda samples, bits: tiff((samples, {281: (1 << bits) - 1}), bits=16),
}
UNSTATED = {
    "png": lambda samples: encoded(".png", samples),
    "tiff": lambda samples: encoded(".tif", samples),
    "tiff that gives its brightest pixel": lambda samples: tiff((samples, {281: int(samples.max()) & ~1}), bits=16),
    "netpbm": lambda samples: netpbm(samples, 65535),
    "jpeg 2000": lambda samples: encoded(".jp2", samples, cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000),
    "opaque alpha": lambda samples: encoded(
        ".png", cv2.cvtColor(samples, cv2.COLOR_BGR2BGRA if samples.ndim == 3 else cv2.COLOR_GRAY2BGRA)
    ),
}


@pytest.mark.parametrize("image", [BGR, GREY], ids=["colour", "grey"])
@pytest.mark.parametrize("bits", [10, 12, 14])
class TestCameraDepths:
    @pytest.mark.parametrize("form", STATED)
    def test_a_stated_depth_is_used_whatever_the_option_says(self, image, bits, form, tmp_path):
        for source in routes(STATED[form](deepened(image, bits), bits), tmp_path):
            assert np.array_equal(load_image(source), load_image(image))
            assert np.array_equal(load_image(source, 1, bits=11), load_image(image, 1))

    @pytest.mark.parametrize("form", UNSTATED)
    def test_an_unstated_depth_is_asked_for(self, image, bits, form, tmp_path):
        samples = deepened(image, bits)
        for source in [samples, *routes(UNSTATED[form](samples), tmp_path)]:
            with pytest.raises(DeployError, match=f"states no depth.*bits={bits}.*--bits"):
                load_image(source)
            assert np.array_equal(load_image(source, bits=bits), load_image(image))


@pytest.mark.parametrize("suffix", ["jp2", "avif"])
def test_compressed_formats_state_their_depth_too(suffix):
    av, samples = pytest.importorskip("av"), deepened(GREY, 12)
    if suffix == "avif":
        data = encoded(".avif", samples, cv2.IMWRITE_AVIF_DEPTH, 12, cv2.IMWRITE_AVIF_QUALITY, 100)
    else:
        codec = av.CodecContext.create("jpeg2000", "w")
        (codec.height, codec.width), codec.pix_fmt = GREY.shape, "gray12le"
        frame = av.VideoFrame.from_ndarray(samples << 4, "gray16le").reformat(format="gray12le")
        data = b"".join(map(bytes, codec.encode(frame) + codec.encode(None)))
    assert np.abs(load_image(data, 1)[..., 0] - GREY.astype(int)).mean() < 1


@pytest.mark.parametrize("white", [100, 1000, 50_000])
def test_a_white_level_need_not_be_a_power_of_two(white):
    data = netpbm(np.array([[0, white // 4, white]]), white)
    np.testing.assert_allclose(load_image(data, 1).ravel(), [0, 64, 255], atol=1)


def test_dark_16_bit_images_are_not_brightened():
    dark = GREY.astype(np.uint16) // 8
    for samples in (dark * 257, dark * 256):
        assert np.array_equal(load_image(samples, 1)[..., 0], dark)
    for source in (deepened(dark, 16), with_sbit(encoded(".png", deepened(dark, 14) << 2), 14)):
        assert np.array_equal(load_image(source, 1, bits=16)[..., 0], dark)
    assert not load_image(np.zeros((4, 4), np.uint16)).any()


def test_unusual_tiff_layouts(tmp_path):
    for data, image in [
        (tiff(BGR.astype(np.uint16) * 257, bits=16, planar=True), BGR),
        (tiff((deepened(255 - GREY, 16), {262: 0}), bits=16), GREY),
        (tiff((np.rot90(deepened(BGR, 16)), {274: 6}), bits=16), BGR),
    ]:
        for source in routes(data, tmp_path):
            assert np.array_equal(load_image(source), load_image(image))
    assert np.array_equal(load_image(encoded(".tif", deepened(GREY, 12).astype(np.int16)), bits=12), load_image(GREY))
    with pytest.raises(DeployError, match="each colour apart"):
        load_image(tiff(deepened(BGR, 12), bits=16, planar=True))
    with pytest.raises(DeployError, match=r"float32.*range"):
        load_image(encoded(".tif", GREY.astype(np.float32)))


def test_the_detectors_option_serves_calls_and_streams_and_leaves_8_bits_alone():
    with Detector(ONNX, bits=10) as detect:
        expected, samples = detect(BGR), deepened(BGR, 10)
        assert len(expected)
        for found in [detect(samples), *detect.stream(iter([samples, encoded(".png", samples), BGR]))]:
            assert_identical(found, expected)
        with pytest.raises(DeployError, match="bits=10, expected at most 1,023"):
            detect(deepened(BGR, 12))


@pytest.mark.parametrize("bits", [0, 7, 17, 12.0, "12", True])
def test_a_wrong_option_is_refused_at_once(bits):
    with pytest.raises(DeployError, match="from 8 to 16"):
        Detector(ONNX, bits=bits)
