"""Real video files, in which every frame differs from every other."""

from fractions import Fraction

import av
import numpy as np


def frame(index, height=32, width=48, seed=0):
    texture = np.random.default_rng(seed).integers(0, 256, (height // 4 + 1, width // 4 + 1, 3), np.uint8)
    pixels = np.roll(texture.repeat(4, 0).repeat(4, 1), index, 1)[:height, :width].copy()
    pixels[:4] = 255 * (index >> np.arange(width) // 4 % 16 & 1)[:, None]  # Its number, in binary.
    return pixels


def write(
    path, count=30, rate=30, size=(32, 48), seed=0, times=None, codec="libx264", options=None, turn=None, **muxing
):
    """`times` in seconds give a variable frame rate. `turn` is degrees anticlockwise, and whether to mirror."""
    with av.open(str(path), "w", options=muxing) as container:
        settings = {"g": "12", "bf": "2", "x264-params": "b-adapt=0"} if codec == "libx264" else {}
        stream = container.add_stream(codec, rate=rate, options=settings | (options or {}))
        stream.height, stream.width = size
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        for index in range(len(times) if times else count):
            picture = av.VideoFrame.from_ndarray(frame(index, *size, seed), format="rgb24")
            picture.pts = round(times[index] * 1000) if times else index
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return path


def decode(path):
    """Every frame, as stored."""
    with av.open(str(path)) as container:
        return np.stack([picture.to_ndarray(format="rgb24") for picture in container.decode(video=0)])


def video(source, **options):
    return {"type": "video", "video": source, **options}
