"""The only code that knows which backend runs. The rest of the package sees `Backend` and `Engine`."""

from scaletrain.backends.backend import Backend, check_support, shards_frozen
from scaletrain.backends.base import Engine, OptimizerPlan, Part, gradient_norms

__all__ = ["Backend", "Engine", "OptimizerPlan", "Part", "check_support", "gradient_norms", "shards_frozen"]
