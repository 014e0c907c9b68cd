"""Real video files, in which every frame differs from every other."""

from fractions import Fraction

import av
import numpy as np

# FFmpeg's number for each, and the shares of red and of blue in its luma.
COLOUR_SPACES = {"BT.601": (5, 0.299, 0.114), "BT.709": (1, 0.2126, 0.0722), "BT.2020": (9, 0.2627, 0.0593)}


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
        stream.codec_context.height, stream.codec_context.width = size
        stream.codec_context.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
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


def write_flat(path, colour, colour_space, full_range):
    """Three frames of one RGB colour, converted here by the standard's own formula. The title is not UTF-8."""
    number, red_share, blue_share = COLOUR_SPACES[colour_space]
    red, green, blue = colour
    luma = red_share * red + (1 - red_share - blue_share) * green + blue_share * blue
    u, v = (blue - luma) / (2 - 2 * blue_share), (red - luma) / (2 - 2 * red_share)
    levels = (
        (luma, 128 + u, 128 + v) if full_range else (16 + luma * 219 / 255, 128 + u * 224 / 255, 128 + v * 224 / 255)
    )
    with av.open(str(path), "w") as container:
        container.metadata["title"] = "caf?"
        stream = container.add_stream("libx264", rate=2)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.colorspace, encoder.color_range = 32, 32, number, 1 + full_range
        for _ in range(3):
            picture = av.VideoFrame(32, 32, "yuv420p")
            for plane, level in zip(picture.planes, levels, strict=True):
                plane.update(bytes([round(level)]) * plane.buffer_size)
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    path.write_bytes(path.read_bytes().replace(b"caf?", "café".encode("latin-1")))
    return path


def decode(path):
    """Every frame, as stored."""
    with av.open(str(path)) as container:
        return np.stack([picture.to_ndarray(format="rgb24") for picture in container.decode(video=0)])


def video(source, **options):
    return {"type": "video", "video": source, **options}
