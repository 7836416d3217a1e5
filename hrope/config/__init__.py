"""Typed settings of a model, its training and its evaluation.

A run's identity leaves out every setting that has the default given here. That lets a later
release add settings, and it means that these defaults never change: change `conf/` instead.
"""

from hrope.config.evaluation import Checkpoint, Description, EvaluateSettings
from hrope.config.model import BOUNDARY_RULES, AxisSettings, BaseShape, GraftSettings, ModelSettings
from hrope.config.training import EvaluationDefaults, LoggerSettings, MuonSettings, OptimSettings, TrainSettings

__all__ = [
    "BOUNDARY_RULES",
    "AxisSettings",
    "BaseShape",
    "Checkpoint",
    "Description",
    "EvaluateSettings",
    "EvaluationDefaults",
    "GraftSettings",
    "LoggerSettings",
    "ModelSettings",
    "MuonSettings",
    "OptimSettings",
    "TrainSettings",
]
