"""Every option, declared once: its name, type, default and help. The shell, YAML and Python all read these."""

from tutee.options.base import Options
from tutee.options.names import *  # noqa: F403
from tutee.options.running import (
    ApiOptions,
    CacheOptions,
    ClearOptions,
    DemoOptions,
    DeviceOptions,
    EvaluateOptions,
    ExportOptions,
    PredictOptions,
    RunOptions,
    ScoringOptions,
)
from tutee.options.synthesis import SynthesisOptions
from tutee.options.training import StudyOptions, TrainOptions
