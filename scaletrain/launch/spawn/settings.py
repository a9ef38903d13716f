"""The process-wide settings that a script or a notebook makes before it trains, and that its ranks should have too."""

import logging
from dataclasses import dataclass, field

import torch

log = logging.getLogger("scaletrain")


def _uses_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@dataclass(frozen=True)
class ProcessSettings:
    """Making one reads the settings of this process."""

    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    tf32: bool = field(default_factory=_uses_tf32)
    cudnn_benchmark: bool = field(default_factory=lambda: torch.backends.cudnn.benchmark)
    deterministic: bool = field(default_factory=torch.are_deterministic_algorithms_enabled)
    only_warns: bool = field(default_factory=torch.is_deterministic_algorithms_warn_only_enabled)
    log_level: int = field(default_factory=lambda: log.level)

    def apply(self) -> None:
        torch.set_default_dtype(self.dtype)
        if self.tf32:
            torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        if self.deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self.only_warns)
        log.setLevel(self.log_level)
