"""Writers for image files that neither Pillow nor OpenCV can make."""

import struct
import zlib

import cv2
import numpy as np


def encoded(suffix, image, *options):
    return cv2.imencode(suffix, image, options)[1].tobytes()


def with_sbit(png, bits):
    """A 16-bit PNG, with the chunk that states how many of its bits are significant."""
    chunk = b"sBIT" + bytes([bits] * (3 if png[25] & 2 else 1))
    return png[:33] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:]


def netpbm(image, white):
    kind, samples = ("P5", image) if image.ndim == 2 else ("P6", image[..., ::-1])
    header = f"{kind}\n# 7 8 9\n{image.shape[1]} {image.shape[0]}\n{white}\n"
    return header.encode() + samples.astype(">u2" if white > 255 else "u1").tobytes()


def tiff(*pages, bits=8, planar=False, tiled=False):
    """Each page is a grey or BGR image, or a pair of one and its extra tags."""
    data, link = bytearray(b"II*\0\0\0\0\0"), 4
    for page in pages:
        image, extra = page if isinstance(page, tuple) else (page, {})
        samples = np.atleast_3d(image)[..., ::-1]
        height, width, channels = samples.shape
        blocks = [_packed(part, bits) for part in (np.dsplit(samples, channels) if planar else [samples])]
        starts, sizes = [len(data) + index * len(blocks[0]) for index in range(len(blocks))], list(map(len, blocks))
        data += b"".join(blocks)
        tags = {256: width, 257: height, 258: [bits] * channels, 259: 1, 262: 2 if channels == 3 else 1, 277: channels}
        tags |= {322: width, 323: height, 324: starts, 325: sizes} if tiled else {273: starts, 278: height, 279: sizes}
        entries = [_entry(data, *tag) for tag in sorted((tags | {284: 2 if planar else 1} | extra).items())]
        struct.pack_into("<I", data, link, len(data))
        data += struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
        link = len(data) - 4
    return bytes(data)


def _packed(samples, bits):
    if bits in (8, 16):
        return samples.astype(f"<u{bits // 8}").tobytes()
    digits = np.unpackbits(samples.astype(">u2").reshape(-1, 1).view("u1"), axis=1)[:, 16 - bits :]
    return np.packbits(digits.reshape(len(samples), -1), axis=1).tobytes()


def _entry(data, tag, value):
    """Several values do not fit in an entry, and are added to `data`."""
    values = np.atleast_1d(value).astype("<u4")
    field = int(values[0])
    if len(values) > 1:
        field = len(data)
        data += values.tobytes()
    return struct.pack("<HHII", tag, 4, len(values), field)
