"""The only code that knows which backend runs. The rest of the package sees `Backend` and `Engine`."""

from scaletrain.backends.access.callers import belongs_to_task, is_engine_attribute
from scaletrain.backends.backend import Backend
from scaletrain.backends.engine import Engine
from scaletrain.backends.optimizers.combined import CombinedOptimizer
from scaletrain.backends.optimizers.model_use import Create, ModelUse
from scaletrain.backends.optimizers.settings import read_settings, write_settings
from scaletrain.backends.runner import MicroPass
from scaletrain.backends.selection import check_support, shards_frozen

__all__ = [
    "Backend",
    "CombinedOptimizer",
    "Create",
    "Engine",
    "MicroPass",
    "ModelUse",
    "belongs_to_task",
    "check_support",
    "is_engine_attribute",
    "read_settings",
    "shards_frozen",
    "write_settings",
]
