"""The frames of a video file: when each is shown, and the upright RGB pixels of those that are asked for.

A first pass reads the packets and decodes none. A second decodes only from each wanted frame's keyframe up to that
frame. It skips packets by count and never seeks, because many containers seek inexactly.
"""

import bisect
import contextlib
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from zoo.errors import InputError
from zoo.inputs.image_files import MAX_SOURCE_PIXELS, on_white
from zoo.inputs.sources import FileSource, SizeCheck, describe, explained, no_size_check, resolve

Pixels = NDArray[np.uint8]  # [height, width, 3]

# FFmpeg's other formats include playlists, which would have it open further files and URLs.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,mxf,gif,apng,h264,hevc,m4v,mpegvideo,ivf,yuv4mpegpipe"
_STATE_THEIR_LENGTH = ("mov", "matroska", "avi")
_WORKING_BYTES = 24  # For each pixel of a frame: what one packet can add to the decoder, and four copies in RGB.
_INTRA = 1  # FFmpeg's number for an I-frame.
_SLACK = 0.5  # Seconds by which a whole file with sound may fall short of the length in its header.


class VideoFile:
    """`times` are in seconds from the first frame. `rate` is in frames a second, and None if it varies."""

    times: NDArray[np.float64]
    rate: float | None

    def __init__(self, source: FileSource, check_size: SizeCheck = no_size_check) -> None:
        self.name = describe(source, "video")
        self._check_size = check_size
        self._pts: list[int] = []  # the frames' timestamps in the order shown; empty if they cannot be trusted
        self._packets: list[int] = []  # the packet of each frame
        self._keyframes: list[tuple[int, int]] = []  # timestamp and packet number
        with explained(self.name):
            self._file = resolve(source)
            with self._open() as (container, stream):
                stamps = self._index_packets(container, stream)
                nominal_rate = float(stream.guessed_rate or stream.average_rate or 25)
                time_base = stream.time_base
            count = len(self._pts) or sum(1 for _ in self._decode([(0, None)]))
        if not count:
            raise InputError(f"{self.name} has no frames")
        self.times, self.rate = np.arange(count) / nominal_rate, nominal_rate
        if len(stamps) == count:
            stated_times = (np.array(stamps) - stamps[0]) * time_base.numerator / time_base.denominator
            if abs(stated_times - self.times).max() > 0.0015:  # Matroska rounds times to milliseconds.
                self.times, self.rate = stated_times, None

    def frames(self, indices: Sequence[int]) -> Iterator[Pixels]:
        """Yields the frames at `indices`, which must be in rising order. One frame is held at a time."""
        from av.video.reformatter import VideoReformatter

        converter = VideoReformatter()  # PyAV's shared one keeps threads, which a forked worker would wait for.
        with explained(self.name):
            for frame in self._decode_chosen(indices):
                if frame is None or frame.is_corrupt:
                    raise InputError(f"{self.name} has a damaged frame; copy it again")
                yield _upright(_opaque_rgb(frame, converter), frame)

    def _decode_chosen(self, indices: Sequence[int]) -> Iterator[Any]:
        if not self._pts:
            yield from _frames_at(indices, enumerate(self._decode([(0, None)])))
            return
        stamps = [self._pts[index] for index in indices]
        intra_stamps = set()

        def with_stamp(frame: Any) -> tuple[int, Any]:
            if frame.pict_type == _INTRA:
                intra_stamps.add(frame.pts)
            return frame.pts, frame

        for done, frame in enumerate(_frames_at(stamps, map(with_stamp, self._decode(self._packet_runs(indices))))):
            if frame is None or frame.pts != stamps[done] or self._keyframe_before(frame.pts)[0] not in intra_stamps:
                # With intra refresh, a keyframe is only where the picture begins to build up.
                yield from _frames_at(stamps[done:], map(with_stamp, self._decode([(self._keyframes[0][1], None)])))
                return
            yield frame

    def _keyframe_before(self, stamp: int) -> tuple[int, int]:
        return self._keyframes[bisect.bisect_right(self._keyframes, stamp, key=lambda pair: pair[0]) - 1]

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        try:
            import av
        except ImportError as error:
            raise InputError("reading a video file needs PyAV: pip install av") from error
        if isinstance(self._file, Path) and self._file.exists() and not self._file.is_file():
            raise InputError(f"{self.name} is not a file; give a video file, or a list of frames")
        file = io.BytesIO(self._file) if isinstance(self._file, bytes) else f"file:{self._file}"
        # A title that is not UTF-8 must not stop the reading. PyAV 19 tolerates one unasked, and lacks the keyword.
        tolerant: Any = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
        try:
            container = av.open(file, options={"format_whitelist": _FORMATS}, **tolerant)
        except (ValueError, EOFError) as error:
            raise InputError(
                f"{self.name} is cut short, or not a video that zoo reads; use MP4, MKV or WebM"
            ) from error
        with container:
            stream: Any = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise InputError(f"{self.name} has no video that FFmpeg can decode")
            if stream.codec_context.width * stream.codec_context.height > MAX_SOURCE_PIXELS:
                raise InputError(f"the frames of {self.name} have over {MAX_SOURCE_PIXELS:,} pixels; scale it down")
            yield container, stream

    def _index_packets(self, container: Any, stream: Any) -> list[int]:
        """Returns the times at which frames are shown, in the stream's ticks, if the file has them."""
        shown = []  # the timestamp and packet number of each frame
        avi_stamps = []  # AVI's decoding timestamps
        numbers = itertools.count()
        seconds_read = 0.0
        kind = container.format.name.partition(",")[0]
        # AVI has only the order of decoding, and a bare stream not even that.
        trust_pts = not (kind in ("avi", "h264", "hevc") and stream.codec_context.has_b_frames)
        for packet in container.demux():
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                seconds_read = max(seconds_read, float((stamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index or not packet.size:
                continue
            if packet.is_corrupt:
                raise InputError(f"{self.name} is cut short or damaged at {seconds_read:.1f} s; copy it again")
            number = next(numbers)
            trust_pts = trust_pts and packet.pts is not None
            if kind == "avi" and packet.dts is not None:
                avi_stamps.append(packet.dts)
            if trust_pts and packet.is_keyframe:
                self._keyframes.append((packet.pts, number))
            # Frames from before the first keyframe cannot be decoded, and an edit may have trimmed others.
            if trust_pts and self._keyframes and packet.pts >= self._keyframes[0][0] and not packet.is_discard:
                shown.append((packet.pts, number))
        duration = (container.duration or 0) / 1e6
        if kind == "avi":  # FFmpeg shortens its duration to suit the size of the file.
            duration = max(duration, float(stream.frames * stream.time_base))
        longest_gap = np.diff(avi_stamps or sorted(stamp for stamp, _ in shown)).max(initial=0) * float(
            stream.time_base
        )
        slack = max(2.5 * longest_gap or _SLACK, _SLACK if len(container.streams) > 1 else 0)
        if kind in _STATE_THEIR_LENGTH and seconds_read < duration - slack:
            raise InputError(f"{self.name} ends after {seconds_read:.1f} s of {duration:.1f} s; copy it again")
        if trust_pts and len(dict(shown)) == len(shown) and self._keyframes == sorted(self._keyframes):
            shown.sort()
            self._pts = [stamp for stamp, _ in shown]
            self._packets = [number for _, number in shown]
        return self._pts or sorted(set(avi_stamps))

    def _packet_runs(self, indices: Sequence[int]) -> list[tuple[int, int]]:
        """Returns the first and last packet of each run that has to be decoded."""
        spans: list[tuple[int, int]] = []
        for index in indices:
            first, last = self._keyframe_before(self._pts[index])[1], self._packets[index]
            if spans and first <= spans[-1][1]:
                first, earlier = spans.pop()
                last = max(last, earlier)
            spans.append((first, last))
        return spans

    def _decode(self, spans: Sequence[tuple[int, int | None]]) -> Iterator[Any]:
        with self._open() as (container, stream):
            packets = (packet for packet in container.demux(stream) if packet.size)
            decoder = stream.codec_context
            read = 0
            for first, last in spans:
                for packet in itertools.islice(packets, first - read, None if last is None else last + 1 - read):
                    pixels = decoder.width * decoder.height
                    self._check_size(_WORKING_BYTES * pixels, source_pixels=pixels)
                    yield from decoder.decode(packet)
                yield from decoder.decode(None)
                decoder.flush_buffers()
                read = (last or 0) + 1


def _opaque_rgb(frame: Any, converter: Any) -> Pixels:
    """Converts a frame to RGB. Transparency is blended on white, as in an image."""
    if not (frame.format.has_palette or any(component.is_alpha for component in frame.format.components)):
        return converter.reformat(frame, format="rgb24").to_ndarray()
    return np.asarray(on_white(Image.fromarray(converter.reformat(frame, format="rgba").to_ndarray())))


def _upright(pixels: Any, frame: Any) -> Pixels:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) goes to (ax + cy, bx + dy).
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _frames_at(stamps: Sequence[int], decoded: Iterator[tuple[int, Any]]) -> Iterator[Any]:
    """Yields, for each stamp, the last frame not after it. Some codecs have packets that show no frame of their own."""
    current, coming = None, next(decoded, None)
    for stamp in stamps:
        while coming is not None and coming[0] <= stamp:
            current, coming = coming[1], next(decoded, None)
        yield current
