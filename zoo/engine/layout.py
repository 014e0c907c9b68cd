"""Where a prompt's tokens and pictures lie, so that any part of it can be read, in any order and again."""

import hashlib
import itertools
import logging
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from zoo.inputs.patches import Picture
from zoo.inputs.prompts import Prepared, PromptReader
from zoo.memory import footprint
from zoo.models.network import Network
from zoo.models.positions import NOUNS, Cursor, Placement, place, split_features, token_kinds


@dataclass
class _Features:
    """The tower's output for one picture, once a request has reached it. It lives while any has yet to pass it."""

    values: Tensor | None = None


SharedFeatures = WeakValueDictionary[bytes, _Features]  # of one call, by the pictures' digests


def digest_of(picture: Picture) -> bytes:
    digest = hashlib.sha256(picture.pixels.contiguous().numpy().data)
    digest.update(repr((picture.pixels.shape, picture.times)).encode())
    return digest.digest()


class PromptLayout:
    """The places of one prompt's tokens. Those of the reply that follows are text, whatever their ids."""

    def __init__(self, prompt: Prepared, network: Network, reader: PromptReader, shared: SharedFeatures) -> None:
        self._prompt, self._network, self._reader = prompt, network, reader
        vision, ids = network.config.vision, np.array(prompt.ids, np.int64)
        kinds, side = token_kinds(ids, vision), vision.spatial_merge_size if vision else 1
        empty = split_features(None, [picture.grid for picture in prompt.pictures], side)
        whole = place(kinds, Cursor(), dict.fromkeys(NOUNS, empty))
        self._positions, self._next = whole.positions, whole.after.position
        sizes = [picture.tokens * picture.grid[0] for picture in prompt.pictures]
        self._places = np.split(np.flatnonzero(kinds), np.cumsum(sizes))[:-1]  # of each picture's tokens
        digests = list(map(digest_of, prompt.pictures))
        self._features = {index: shared.setdefault(digest, _Features()) for index, digest in enumerate(digests)}
        self.keys = ids  # equal only where the model would read the same: a picture's tokens stand for its pixels
        for digest, places in zip(digests, self._places, strict=True):
            ids[places] = -1 - (int.from_bytes(digest[:8]) >> 1)
        self.fingerprint = hashlib.sha256(self.keys.data).digest()

    def positions(self, start: int, end: int) -> NDArray[np.int64]:
        length = len(self.keys)
        later = np.arange(max(start, length), end) + self._next - length
        return np.concatenate([self._positions[:, start:end], np.broadcast_to(later, (3, len(later)))], axis=1)

    def placement(self, start: int, end: int) -> Placement:
        """The positions and image features of these tokens. The tower runs for a picture that is new to the call."""
        visual = []
        for index, places in enumerate(self._places if start < len(self.keys) or self._features else ()):
            first, last = places.searchsorted([start, end]).tolist()
            if first < last:
                held = self._features.setdefault(index, _Features())  # A request that is read again has let go of it.
                features = held.values = self._encode(index) if held.values is None else held.values
                breaks = [first, *(np.flatnonzero(np.diff(places[first:last]) > 1) + first + 1).tolist(), last]
                visual += [(int(places[a]) - start, features[a:b]) for a, b in itertools.pairwise(breaks)]
            if last == len(places):
                self._features.pop(index, None)
        return Placement(self.positions(start, end), visual, Cursor())

    def _encode(self, index: int) -> Tensor:
        network, picture = self._network, self._prompt.pictures[index]
        noun, grids = "video" if picture.times else "picture", [picture.grid]
        logging.getLogger("zoo").info(f"looking at a {noun} of {len(self._places[index]):,} tokens")
        need = footprint.of_tower(network, grids) + footprint.of_visual_tokens(network, grids)
        with self._reader.room.hold(need, f"this {noun}"):
            return network.require_tower()(
                self._reader.pictures.patches(picture).values.to(network.device, network.dtype), grids
            )
