"""What an image file says about its pages, read before any pixel is allocated. OpenCV cannot do this."""

import os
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
NEW_SUBFILE_TYPE = 254
SUBFILE_TYPE = 255
WIDTH = 256
HEIGHT = 257
BITS_PER_SAMPLE = 258
PHOTOMETRIC = 262
ORIENTATION = 274
SAMPLES_PER_PIXEL = 277
MAX_SAMPLE_VALUE = 281
PLANAR_CONFIGURATION = 284
TILE_WIDTH = 322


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
    if page.format == "PNG":
        return [_with_png_depth(page, file)]
    if page.format == "PPM":
        return [_with_netpbm_depth(page, file)]
    if page.format == "JPEG2000":
        return [_with_jpeg2000_depth(page, file)]
    return [page]


def _has_jpeg_end(file: IO[bytes]) -> bool:
    """`file` is past the header, whose thumbnail has an end of its own. Phones append more data after the end."""
    pixels_start = file.tell()
    file.seek(-len(JPEG_END), os.SEEK_END)
    if file.read() == JPEG_END:
        return True
    file.seek(pixels_start)
    return JPEG_END in file.read()


def _with_png_depth(page: Page, file: IO[bytes]) -> Page:
    file.seek(24)  # into the IHDR chunk, past the width and the height
    stored_bits, colour_type = file.read(2)
    if stored_bits != 16:
        return page
    has_colour = colour_type & 2 != 0
    colours = 3 if has_colour else 1
    # The sBIT chunk has one byte for each channel: how many of its bits are significant.
    bits = max(_png_chunk(file, b"sBIT")[:colours], default=16)
    depth = StatedDepth(2 ** max(bits, 8) - 1, may_be_stretched=True) if bits < 16 else None
    return page._replace(is_wide=True, depth=depth)


def _png_chunk(file: IO[bytes], wanted: bytes) -> bytes:
    """The content of a chunk that comes before the pixels, or nothing."""
    file.seek(8)  # past the signature
    while True:
        length, kind = struct.unpack(">I4s", file.read(8))
        if kind == wanted:
            return file.read(length)
        if kind == b"IDAT":
            return b""
        file.seek(length + 4, os.SEEK_CUR)  # past the content and its checksum


def _with_netpbm_depth(page: Page, file: IO[bytes]) -> Page:
    file.seek(0)
    kind, *fields = re.sub(rb"#[^\r\n]*", b" ", file.read(HEADER_BYTES)).split(maxsplit=4)
    if kind not in (b"P2", b"P3", b"P5", b"P6"):  # one bit a pixel, or floats
        return page
    white = int(fields[2])  # after the width and the height
    if white <= 255:
        return page._replace(needs_pillow=white < 255)
    return page._replace(is_wide=True, depth=StatedDepth(white) if white < FULL_WHITE else None)


def _with_jpeg2000_depth(page: Page, file: IO[bytes]) -> Page:
    file.seek(0)
    start_of_codestream = b"\xff\x4f\xff\x51"
    _, found, codestream = file.read(HEADER_BYTES).partition(start_of_codestream)
    bits = (codestream[38] & 0x7F) + 1 if found else 8  # the first component's precision
    return page._replace(is_wide=bits > 8, depth=StatedDepth(2**bits - 1) if 8 < bits < 16 else None)


def _tiff_pages(file: IO[bytes]) -> list[Page]:
    """Read from the tags alone, since Pillow opens no 10- or 14-bit TIFF."""
    stored = [tiff_page(tags, offset) for offset, tags in _tiff_directories(file)]
    pages: list[Page] = []
    for candidate in stored:
        is_level_of_last_page = bool(pages) and _is_pyramid_level(candidate, pages[-1])
        if not _is_auxiliary(candidate) and not is_level_of_last_page:
            pages.append(candidate)
    return pages or [stored[0]]


def _tiff_directories(file: IO[bytes]) -> Iterator[tuple[int, Any]]:
    """Where the file is cut short, the last directory is empty. It counts as a page, so that the loss is reported."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    end = file.seek(0, os.SEEK_END)
    file.seek(0)
    header = file.read(16)
    if not _is_big_tiff(header):
        header = header[:8]
    offset = ImageFileDirectory_v2(header).next
    seen = set()  # a damaged file's directories may form a loop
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
    elif white in [2**bits - 1 for bits in range(8, 16)]:  # any other value is just the brightest pixel's
        depth = StatedDepth(white)
    height, width = int(tags.get(HEIGHT, 0)), int(tags.get(WIDTH, 0))
    return Page("TIFF", height, width, position=offset, is_wide=stored_bits > 8, depth=depth, tags=tags)


def _is_big_tiff(data: bytes | bytearray) -> bool:
    """BigTIFF has offsets of 8 bytes, not 4, and so a longer header."""
    return b"+" in data[:4]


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
    if _is_big_tiff(data):
        struct.pack_into(f"{order}Q", data, 8, page.position)
    else:
        struct.pack_into(f"{order}I", data, 4, page.position)
