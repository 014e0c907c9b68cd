"""Lets qwen-vl-utils read video files."""

import sys
import types

import av
from qwen_vl_utils import vision_process

from tests import clips


class VideoReader:
    """The three calls that qwen-vl-utils makes to decord, which has no wheels for many machines, served by PyAV."""

    def __init__(self, path):
        self.path, self.frames = path, clips.decode(path)

    def __len__(self):
        return len(self.frames)

    def get_avg_fps(self):
        with av.open(self.path) as container:
            return float(container.streams.video[0].average_rate)

    def get_batch(self, indices):
        return types.SimpleNamespace(asnumpy=lambda: self.frames[indices])


def serve_decord(monkeypatch):
    monkeypatch.setitem(sys.modules, "decord", types.SimpleNamespace(VideoReader=VideoReader))
    monkeypatch.setattr(vision_process, "get_video_reader_backend", lambda: "decord")
