"""Small videos whose frames can be told apart."""

from fractions import Fraction

import av
import numpy as np

from mqa_deploy.demo.shapes import draw_scene

MILLISECOND = Fraction(1, 1000)


def frame_number(index, size=(96, 128)):
    return np.roll(draw_scene(np.random.default_rng(index // 10), *size).image, index % 10, axis=1)


def write_video(path, count=60, codec="libx264", size=(96, 128), milliseconds=None, sound=0, prepare=None, **options):
    """20 frames a second, unless `milliseconds` gives each frame's time. `sound` is the audio's length in seconds."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate=20)
        stream.height, stream.width = size
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.options = {"g": "10", "x265-params": "log-level=none", "deadline": "realtime"}
        if not codec.startswith("lib"):  # the older codecs' default quality is very low
            stream.options["qmax"] = "3"
        if milliseconds:
            stream.codec_context.time_base = MILLISECOND
        if prepare:
            prepare(stream)
        audio = container.add_stream("aac", rate=44100, layout="mono") if sound else None
        for index in range(count):
            frame = av.VideoFrame.from_ndarray(frame_number(index, size), "bgr24")
            if milliseconds:
                frame.pts, frame.time_base = milliseconds[index], MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            noise = np.random.default_rng(0).uniform(-1, 1, (1, 44100 * sound)).astype(np.float32)
            samples = av.AudioFrame.from_ndarray(noise, "fltp", "mono")
            samples.sample_rate, samples.pts = 44100, 0
            container.mux(audio.encode(samples) + audio.encode())
    return path
