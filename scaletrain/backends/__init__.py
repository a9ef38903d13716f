"""The only code that knows which backend runs. The rest of the package sees `Backend` and `Engine`."""

from scaletrain.backends.backend import Backend, MicroPass, check_support, shards_frozen
from scaletrain.backends.base import Engine, OptimizerPlan, Part
from scaletrain.backends.callers import belongs_to_task
from scaletrain.backends.optimizer_settings import read_settings, write_settings

__all__ = [
    "Backend",
    "Engine",
    "MicroPass",
    "OptimizerPlan",
    "Part",
    "belongs_to_task",
    "check_support",
    "read_settings",
    "shards_frozen",
    "write_settings",
]
