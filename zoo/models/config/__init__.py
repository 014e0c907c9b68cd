"""config.json, parsed and checked. Every size of a model comes from here."""

from zoo.models.config.delta import DeltaConfig
from zoo.models.config.experts import ExpertLayout, MoeConfig
from zoo.models.config.model import Config
from zoo.models.config.rope import RopeConfig
from zoo.models.config.vision import VisionConfig

__all__ = ["Config", "DeltaConfig", "ExpertLayout", "MoeConfig", "RopeConfig", "VisionConfig"]
