"""The sections of a recipe. Each layer takes its own section; none of this imports torch."""

from distill.settings.base import Seed, Settings
from distill.settings.data import DataSettings
from distill.settings.decoding import DecodingSettings, RequestSettings
from distill.settings.drafter import DrafterSettings
from distill.settings.evaluation import EvalSettings
from distill.settings.export import Engine, ExportSettings
from distill.settings.target import Dtype, SamplingSettings, TargetSettings
from distill.settings.training import LossSettings, TrainSettings

__all__ = [
    "DataSettings",
    "DecodingSettings",
    "DrafterSettings",
    "Dtype",
    "Engine",
    "EvalSettings",
    "ExportSettings",
    "LossSettings",
    "RequestSettings",
    "SamplingSettings",
    "Seed",
    "Settings",
    "TargetSettings",
    "TrainSettings",
]
