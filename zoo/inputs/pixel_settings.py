"""What a checkpoint's image or video processor was saved with, found and read as transformers does."""

import re
from dataclasses import dataclass
from typing import Self

from zoo.fields import Fields, Folder
from zoo.inputs.selection import FrameRate, is_number
from zoo.inputs.warn import warn
from zoo.models.config import VisionConfig

# Where settings are looked for after processor_config.json, in order.
_FILES = {
    "image": ("preprocessor_config.json",),
    "video": ("video_preprocessor_config.json", "preprocessor_config.json"),
}
PUBLISHED_PIXELS = {"image": (256 * 256, 4096 * 4096), "video": (64 * 64, 24 * 1024 * 1024)}
PROCESSOR_CLASSES = {"image": "Qwen2VLImageProcessor", "video": "Qwen3VLVideoProcessor"}
# Fine-tuning tools also write names that transformers does not have, such as Qwen3VLImageProcessor.
_CLASS_NAMES = {"image": r"Qwen\w*ImageProcessor\w*", "video": r"Qwen3\w*VideoProcessor"}
_FILTERS = {0: "nearest-exact", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers, and PyTorch's names.
_APPLIED = frozenset({
    "cap_pixels_per_frame", "do_normalize", "do_rescale", "do_resize", "do_sample_frames", "fps", "image_mean",
    "image_std", "max_frames", "max_pixels", "max_video_tokens", "merge_size", "min_frames", "min_pixels",
    "num_frames", "patch_size", "resample", "rescale_factor", "size", "temporal_patch_size",
})  # fmt: skip
# Qwen's processors save these too, and give the same pixels whatever they hold.
_WITHOUT_EFFECT = frozenset({
    "auto_map", "crop_size", "data_format", "default_to_square", "device", "disable_grouping", "do_center_crop",
    "do_convert_rgb", "do_pad", "image_processor_type", "image_seq_length", "input_data_format", "max_duration",
    "max_image_size", "model_valid_processing_keys", "pad_size", "processor_class", "return_metadata",
    "return_tensors", "size_divisor", "video_metadata", "video_processor_type",
})  # fmt: skip


@dataclass(frozen=True)
class PixelSettings:
    """The settings for images or for videos, whose pixel limits are for all frames together."""

    min_pixels: int
    max_pixels: int
    frame_tokens: int | None  # the limit for each frame of a video, under cap_pixels_per_frame
    resize: bool
    filter: str
    normalise: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rescale_factor: float
    rate: FrameRate
    refusal: str | None  # why no picture can be read with these settings; text can be, so loading goes on

    @classmethod
    def read(cls, folder: Folder | None, vision: VisionConfig, noun: str) -> Self:
        fields = _read_settings(folder, noun) if folder else Fields({}, "the defaults")
        sizes = {
            "patch_size": vision.patch_size,
            "temporal_patch_size": vision.temporal_patch_size,
            "merge_size": vision.spatial_merge_size,
        }
        for key, expected in sizes.items():
            if fields.integer(key, expected) != expected:
                fields.refuse(key, f"{expected}, as in config.json")
        normalise = _is_on(fields, "do_normalize")
        capped = fields.flag("cap_pixels_per_frame", False)
        std = _per_channel(fields, "image_std") if normalise else (1, 1, 1)
        if 0 in std:
            fields.refuse("image_std", "other than zero")
        return cls(
            *_pixel_limits(fields, noun),
            frame_tokens=fields.integer("max_video_tokens", 768) if capped and noun == "video" else None,
            resize=_is_on(fields, "do_resize"),
            filter=_FILTERS.get(fields.integer("resample", 3, least=0), "unsupported"),
            normalise=normalise,
            mean=_per_channel(fields, "image_mean") if normalise else (0, 0, 0),
            std=std,
            rescale_factor=fields.number("rescale_factor", 1 / 255) if _is_on(fields, "do_rescale") else 1,
            rate=_frame_rate(fields) if noun == "video" else FrameRate(),
            refusal=_refusal(fields, noun),
        )


def _read_settings(folder: Folder, noun: str) -> Fields:
    fields = Fields.read(folder / "processor_config.json", optional=True).section(f"{noun}_processor")
    for name in _FILES[noun]:
        if not fields.values:
            fields = Fields.read(folder / name, optional=True)
    known = _APPLIED | _WITHOUT_EFFECT
    if unknown := [key for key in fields.values if key in fields and key not in known and not key.startswith("_")]:
        warn(f"{fields.where} has settings that zoo does not know or use: {', '.join(unknown)}")
    # The keywords of AutoProcessor.from_pretrained are saved with the tokenizer as well, and there they come first.
    tokenizer = Fields.read(folder / "tokenizer_config.json", optional=True)
    if overrides := {key: tokenizer.values[key] for key in _APPLIED if key in tokenizer}:
        kept = dict(fields.values)
        if "size" in overrides:
            kept |= {"min_pixels": None, "max_pixels": None}
        return Fields(kept | overrides, f"{fields.where} or tokenizer_config.json")
    return fields


def _is_on(fields: Fields, key: str) -> bool:
    """Whether a preprocessing step is on. It is on by default, and a null turns it off."""
    return fields.flag(key, key not in fields.values)


def _pixel_limits(fields: Fields, noun: str) -> tuple[int, int]:
    size = fields.section("size")
    min_pixels, max_pixels = PUBLISHED_PIXELS[noun]
    min_pixels = size.integer("shortest_edge", size.integer("min_pixels", min_pixels))
    max_pixels = size.integer("longest_edge", size.integer("max_pixels", max_pixels))
    if noun == "image":  # transformers reads these two for images alone.
        return fields.integer("min_pixels", min_pixels), fields.integer("max_pixels", max_pixels)
    return min_pixels, max_pixels


def _per_channel(fields: Fields, key: str) -> tuple[float, ...]:
    value = fields.values[key] if key in fields else 0.5
    values = value if isinstance(value, list) else [value]
    if len(values) not in (1, 3) or not all(map(is_number, values)):
        fields.refuse(key, "one number or three")
    return tuple(values * (3 // len(values)))


def _frame_rate(fields: Fields) -> FrameRate:
    return FrameRate(
        fps=None if "fps" in fields.values and "fps" not in fields else fields.number("fps", FrameRate.fps),
        min_frames=fields.integer("min_frames", FrameRate.min_frames, least=0),
        max_frames=fields.integer("max_frames", FrameRate.max_frames),
        num_frames=fields.integer("num_frames") if "num_frames" in fields else None,
        do_sample_frames=_is_on(fields, "do_sample_frames"),
    )


def _refusal(fields: Fields, noun: str) -> str | None:
    key = f"{noun}_processor_type"
    if key in fields and not re.fullmatch(_CLASS_NAMES[noun], str(fields.values[key])):
        return f'"{key}" in {fields.where} is {fields.values[key]!r}; zoo implements {PROCESSOR_CLASSES[noun]}'
    if (resample := fields.integer("resample", 3, least=0)) not in _FILTERS:
        return f'"resample" in {fields.where} is {resample}; zoo implements 0 (nearest), 2 (bilinear) and 3 (bicubic)'
    size = fields.section("size")
    for key in size.values:
        if key in size and key not in ("shortest_edge", "longest_edge", "min_pixels", "max_pixels"):
            return f'{size.where} has "{key}"; zoo sizes {noun}s by shortest_edge and longest_edge'
    return None
