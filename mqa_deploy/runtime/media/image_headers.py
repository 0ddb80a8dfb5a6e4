"""What an image file says about its pages, read before any pixel is allocated. OpenCV cannot do this."""

import re
import struct
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from mqa_deploy.runtime.media.bit_depth import FULL_WHITE, StatedDepth

# Other formats use further frames for previews, depth maps and layers: a phone's JPEG is often such an MPO file.
ANIMATED_FORMATS = ("AVIF", "GIF", "PNG", "WEBP")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG_END = b"\xff\xd9"
HEADER_BYTES = 1 << 16

# TIFF's tags.
NEW_SUBFILE_TYPE, SUBFILE_TYPE, WIDTH, HEIGHT, BITS_PER_SAMPLE, PHOTOMETRIC = 254, 255, 256, 257, 258, 262
ORIENTATION, SAMPLES_PER_PIXEL, MAX_SAMPLE_VALUE, PLANAR_CONFIGURATION, TILE_WIDTH = 274, 277, 281, 284, 322


class Page(NamedTuple):
    format: str
    height: int
    width: int
    position: int = 0
    """The offset of a TIFF page's directory, or the index of an animation's frame."""
    is_wide: bool = False
    """Whether a sample takes more than 8 bits."""
    depth: StatedDepth | None = None
    needs_pillow: bool = False
    """Whether some release of OpenCV misreads the page, or cannot read it."""
    lacks_end_marker: bool = False
    """Whether a JPEG is cut short, if only by its last two bytes."""
    tags: Any = None
    """A TIFF page's tags."""

    @property
    def is_inverted(self) -> bool:
        """Whether 0 stands for white."""
        return self.tags is not None and self.tags.get(PHOTOMETRIC) == 0

    @property
    def is_planar(self) -> bool:
        """Whether each colour is stored apart from the others."""
        tags = self.tags or {}
        return tags.get(PLANAR_CONFIGURATION) == 2 and tags.get(SAMPLES_PER_PIXEL, 1) > 1


def read_headers(file: IO[bytes]) -> list[Page]:
    """One entry for each page. For a damaged file, Pillow raises all sorts of errors."""
    from PIL import Image

    file.seek(0)
    if file.read(4) in TIFF_SIGNATURES:
        return _tiff_pages(file)
    image = Image.open(file)
    page = Page(image.format or "", image.height, image.width)
    if page.format in ("JPEG", "MPO"):
        return [page._replace(lacks_end_marker=not _has_jpeg_end(file))]
    if page.format in ANIMATED_FORMATS and (frames := getattr(image, "n_frames", 1)) > 1:
        return [page._replace(position=index, needs_pillow=True) for index in range(frames)]
    # OpenCV ignores an AVIF's rotation. Its older releases also ignore a WebP's, and read no GIF.
    if page.format in ("AVIF", "GIF") or (page.format == "WEBP" and "exif" in image.info):
        return [page._replace(needs_pillow=True)]
    add_depth = {"PNG": _with_png_depth, "PPM": _with_netpbm_depth, "JPEG2000": _with_jpeg2000_depth}.get(page.format)
    return [add_depth(page, file) if add_depth else page]


def _has_jpeg_end(file: IO[bytes]) -> bool:
    """`file` is past the header, whose thumbnail has an end of its own. Phones append more data after the end."""
    pixels_start = file.tell()
    file.seek(-2, 2)
    if file.read() == JPEG_END:
        return True
    file.seek(pixels_start)
    return JPEG_END in file.read()


def _with_png_depth(page: Page, file: IO[bytes]) -> Page:
    file.seek(24)
    stored_bits, colour_type = file.read(2)
    if stored_bits != 16:
        return page
    colours = 3 if colour_type & 2 else 1
    bits = max(_png_chunk(file, b"sBIT")[:colours], default=16)
    depth = StatedDepth((1 << max(bits, 8)) - 1, may_be_stretched=True) if bits < 16 else None
    return page._replace(is_wide=True, depth=depth)


def _png_chunk(file: IO[bytes], wanted: bytes) -> bytes:
    """The content of a chunk that comes before the pixels, or nothing."""
    file.seek(8)
    while True:
        length, kind = struct.unpack(">I4s", file.read(8))
        if kind == wanted:
            return file.read(length)
        if kind == b"IDAT":
            return b""
        file.seek(length + 4, 1)  # past the content and its checksum


def _with_netpbm_depth(page: Page, file: IO[bytes]) -> Page:
    file.seek(0)
    kind, *fields = re.sub(rb"#[^\r\n]*", b" ", file.read(HEADER_BYTES)).split(maxsplit=4)
    if kind not in (b"P2", b"P3", b"P5", b"P6"):  # one bit a pixel, or floats
        return page
    white = int(fields[2])
    if white <= 255:
        return page._replace(needs_pillow=white < 255)
    return page._replace(is_wide=True, depth=StatedDepth(white) if white < FULL_WHITE else None)


def _with_jpeg2000_depth(page: Page, file: IO[bytes]) -> Page:
    file.seek(0)
    _, found, codestream = file.read(HEADER_BYTES).partition(b"\xff\x4f\xff\x51")
    bits = (codestream[38] & 0x7F) + 1 if found else 8  # the first component's precision
    return page._replace(is_wide=bits > 8, depth=StatedDepth((1 << bits) - 1) if 8 < bits < 16 else None)


def _tiff_pages(file: IO[bytes]) -> list[Page]:
    """Read from the tags alone, since Pillow opens no 10- or 14-bit TIFF."""
    images = [tiff_page(tags, offset) for offset, tags in _tiff_directories(file)]
    pages: list[Page] = []
    for image in images:
        if not _is_auxiliary(image) and not (pages and _is_pyramid_level(image, pages[-1])):
            pages.append(image)
    return pages or [images[0]]


def _tiff_directories(file: IO[bytes]) -> Iterator[tuple[int, Any]]:
    """Where the file is cut short, the last directory is empty. It counts as a page, so that the loss is reported."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    end = file.seek(0, 2)
    file.seek(0)
    header = file.read(16)
    header = header if b"+" in header[:4] else header[:8]  # BigTIFF's is longer
    offset, seen = ImageFileDirectory_v2(header).next, set()
    while offset and offset not in seen:
        seen.add(offset)
        tags = ImageFileDirectory_v2(header)
        if offset < end:
            file.seek(offset)
            tags.load(file)
        yield offset, tags
        offset = tags.next if tags else 0


def tiff_page(tags: Any, offset: int = 0) -> Page:
    stored_bits = max(tags.get(BITS_PER_SAMPLE, (1,)))
    white = max(tags.get(MAX_SAMPLE_VALUE, (FULL_WHITE,)))
    depth = None
    if 8 < stored_bits < 16:
        depth = StatedDepth(FULL_WHITE)  # OpenCV stretches packed samples
    elif white in [(1 << bits) - 1 for bits in range(8, 16)]:  # any other value is just the brightest pixel's
        depth = StatedDepth(white)
    return Page("TIFF", int(tags.get(HEIGHT, 0)), int(tags.get(WIDTH, 0)), offset, stored_bits > 8, depth, tags=tags)


def _is_auxiliary(image: Page) -> bool:
    """Whether its tags call it a reduced copy or a mask of another image."""
    reduced, mask = 1, 4
    return bool(image.tags.get(NEW_SUBFILE_TYPE, 0) & (reduced | mask)) or image.tags.get(SUBFILE_TYPE) == 2


def _is_pyramid_level(image: Page, full: Page) -> bool:
    """Slide scanners do not mark their levels. These are smaller images of the same shape, after a tiled one."""
    if TILE_WIDTH not in full.tags or not 0 < image.width < full.width:
        return False
    return abs(image.height * full.width - image.width * full.height) <= max(full.height, full.width)


def point_at_tiff_page(data: bytearray, page: Page) -> None:
    """Make `page` the file's first, which is the one that OpenCV decodes."""
    order = "<" if data[:2] == b"II" else ">"
    if b"+" in data[:4]:
        struct.pack_into(f"{order}Q", data, 8, page.position)
    else:
        struct.pack_into(f"{order}I", data, 4, page.position)
