"""The image and video tokens within a prompt's ids: matching them with pictures, and cutting around them."""

import itertools
from collections.abc import Sequence

from zoo.errors import InputError
from zoo.inputs.patches import Picture


def token_count(picture: Picture) -> int:
    return picture.tokens * picture.grid[0]


def repeats(ids: Sequence[int], pictures: Sequence[Picture], placeholders: Sequence[int]) -> list[int]:
    """Returns how often each id has to stand. An image may have one placeholder for all its tokens."""
    image, video = placeholders
    found = [token for token in ids if token in placeholders]
    if found == [video if x.times else image for x in pictures for _ in range(token_count(x))]:
        return [1] * len(ids)
    if any(picture.times for picture in pictures) or found != [image] * len(pictures):
        raise InputError(
            f"the ids have {len(found):,} image and video tokens, and the pictures need "
            f"{list(map(token_count, pictures))}; give those, or one for each image"
        )
    counts = map(token_count, pictures)
    return [next(counts) if token == image else 1 for token in ids]


def whole_within(
    ids: Sequence[int], pictures: Sequence[Picture], placeholders: Sequence[int], length: int, opening: int | None
) -> tuple[int, int]:
    """Returns the most ids, up to `length`, that cut no picture, and the number of pictures in them."""
    places = [index for index, token in enumerate(ids) if token in placeholders]
    spans = itertools.pairwise([0, *itertools.accumulate(map(token_count, pictures))])
    for count, (first, end) in enumerate(spans):
        if places[end - 1] >= length:
            start = places[first]
            return min(length, start - (start > 0 and ids[start - 1] == opening)), count
    return length, len(pictures)
