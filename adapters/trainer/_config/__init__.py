"""A run's settings as a typed object. It imports a framework only to check a named optimizer."""

from libddp.trainer._config.errors import ConfigError
from libddp.trainer._config.named import OptimizerConfig, SchedulerConfig
from libddp.trainer._config.schema import Config
from libddp.trainer._config.section import ConfigSection

__all__ = ["Config", "ConfigError", "ConfigSection", "OptimizerConfig", "SchedulerConfig"]
