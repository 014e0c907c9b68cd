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
from zoo.lora.routing import for_all_tokens, routed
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
    """The positions and image features of a prompt's tokens. Those of its reply are text, whatever their ids."""

    def __init__(
        self, prompt: Prepared, network: Network, reader: PromptReader, shared: SharedFeatures, adapter: int = 0
    ) -> None:
        self.adapter = adapter
        self._prompt = prompt
        self._network = network
        self._reader = reader
        vision = network.config.vision
        ids = np.array(prompt.ids, np.int64)
        kinds = token_kinds(ids, vision)
        grids = [picture.grid for picture in prompt.pictures]
        sizes_only = split_features(None, grids, vision.spatial_merge_size if vision else 1)
        whole_prompt = place(kinds, Cursor(), dict.fromkeys(NOUNS, sizes_only))
        self._positions = whole_prompt.positions
        self._first_reply_position = whole_prompt.after.position
        token_counts = [picture.tokens * picture.grid[0] for picture in prompt.pictures]
        self._picture_indices = np.split(np.flatnonzero(kinds), np.cumsum(token_counts))[:-1]  # of each one's tokens
        digests = list(map(digest_of, prompt.pictures))
        self._features = {index: shared.setdefault(digest, _Features()) for index, digest in enumerate(digests)}
        # The prefix cache compares these. They are the ids, but a picture's tokens are a digest of its pixels.
        self.keys = ids
        for digest, indices in zip(digests, self._picture_indices, strict=True):
            self.keys[indices] = -1 - (int.from_bytes(digest[:8]) >> 1)
        self.keys[0] ^= adapter << 32  # Prompts of different adapters then have no beginning in common.
        self.fingerprint = hashlib.sha256(self.keys.data).digest()

    def positions(self, start: int, end: int) -> NDArray[np.int64]:
        first_new, shift = max(start, len(self.keys)), self._first_reply_position - len(self.keys)
        later = np.array([range(first_new + shift, end + shift)] * 3, np.int64)
        return later if start == first_new else np.concatenate([self._positions[:, start:end], later], axis=1)

    def placement(self, start: int, end: int) -> Placement:
        """The positions and image features of these tokens. The tower runs for a picture that is new to the call."""
        visual = []
        for index, indices in enumerate(self._picture_indices if start < len(self.keys) or self._features else ()):
            first, last = indices.searchsorted([start, end]).tolist()
            if first < last:
                entry = self._features.setdefault(index, _Features())  # A preempted request has dropped its entry.
                features = entry.values = self._encode(index) if entry.values is None else entry.values
                breaks = [first, *(np.flatnonzero(np.diff(indices[first:last]) > 1) + first + 1).tolist(), last]
                visual += [(int(indices[a]) - start, features[a:b]) for a, b in itertools.pairwise(breaks)]
            if last == len(indices):
                self._features.pop(index, None)
        return Placement(self.positions(start, end), visual, Cursor())

    def _encode(self, index: int) -> Tensor:
        network, picture = self._network, self._prompt.pictures[index]
        noun, grids = "video" if picture.times else "picture", [picture.grid]
        logging.getLogger("zoo").info(f"looking at a {noun} of {len(self._picture_indices[index]):,} tokens")
        need = footprint.of_tower(network, grids) + footprint.of_visual_tokens(network, grids)
        with self._reader.room.hold(need, f"this {noun}"), routed(for_all_tokens(self.adapter, network.device)):
            return network.require_tower()(
                self._reader.pictures.patches(picture).values.to(network.device, network.dtype), grids
            )
