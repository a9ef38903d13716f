"""What each backend name means. Other code looks a name up here, and never takes it apart."""

from dataclasses import dataclass
from typing import Literal

BackendName = Literal[
    "ddp", "ddp-zero1", "fsdp", "hsdp", "fsdp-offload", "zero1", "zero2", "zero3", "zero2-offload", "zero3-offload"
]


@dataclass(frozen=True)
class BackendKind:
    """The engine behind a backend name, and what it shards.

    Args:
        engine: The folder in `scaletrain/backends` that runs it.
        stage: As ZeRO counts: 1 shards the optimizer state, 2 the gradients too, and 3 the parameters too.
        keys: The tuning keys of the config's `backend` section that it takes.
        offload: The optimizer's state and step are on the CPU.
        hybrid: It shards within a group of ranks, and replicates across the groups.
    """

    engine: Literal["ddp", "fsdp", "zero"]
    stage: int
    keys: tuple[str, ...]
    offload: bool = False
    hybrid: bool = False

    @property
    def shards_optimizer_state(self) -> bool:
        return self.stage >= 1

    @property
    def shards_parameters(self) -> bool:
        return self.stage == 3


_DDP_KEYS = ("bucket_mb",)
_FSDP_KEYS = ("half_weights", "reshard_after_forward")
_ZERO_KEYS = ("half_weights", "bucket_mb")

BACKENDS: dict[str, BackendKind] = {
    "ddp": BackendKind("ddp", 0, _DDP_KEYS),
    "ddp-zero1": BackendKind("ddp", 1, _DDP_KEYS),
    "fsdp": BackendKind("fsdp", 3, _FSDP_KEYS),
    "hsdp": BackendKind("fsdp", 3, (*_FSDP_KEYS, "group_size"), hybrid=True),
    "fsdp-offload": BackendKind("fsdp", 3, _FSDP_KEYS, offload=True),
    "zero1": BackendKind("zero", 1, _ZERO_KEYS),
    "zero2": BackendKind("zero", 2, _ZERO_KEYS),
    "zero3": BackendKind("zero", 3, _ZERO_KEYS),
    "zero2-offload": BackendKind("zero", 2, (*_ZERO_KEYS, "cpu_adam"), offload=True),
    "zero3-offload": BackendKind("zero", 3, (*_ZERO_KEYS, "cpu_adam", "offload_parameters"), offload=True),
}


def backend_name(engine: str, stage: int, offload: bool = False, hybrid: bool = False) -> str | None:
    """The name of the backend with these properties, if there is one."""
    for name, kind in BACKENDS.items():
        if (kind.engine, kind.stage, kind.offload, kind.hybrid) == (engine, stage, offload, hybrid):
            return name
    return None
