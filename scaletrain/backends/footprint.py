"""What each backend keeps in memory and sends, by arithmetic on a model's sizes."""

from dataclasses import astuple, dataclass

from scaletrain.backends.engine import HALF_WEIGHTS_FROM
from scaletrain.config.adoption.deepspeed_keys import ZERO, tuning
from scaletrain.config.schema import BackendConfig

MIN_BUCKET, _MAX_BUCKET = 2**22, 2**27  # elements


def zero_bucket(total: int, block: int) -> int:
    return min(total, max(MIN_BUCKET, min(block, _MAX_BUCKET)))


@dataclass(frozen=True)
class Sizes:
    """One optimizer's parameters or a frozen model's, in elements."""

    total: int
    trainable: int
    block: int  # the largest
    outside: int  # of any block
    tensor: int  # the largest
    slot_bytes: float  # of optimizer state, for each trainable element
    ema: bool = False
    shard: bool = True
    needs_fp32: bool = False
    width: float = 4  # mean bytes of a weight; frozen ones may be stored in 16 bits


@dataclass(frozen=True)
class Footprint:
    """In bytes for each rank."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0  # with master weights and EMA
    host: float = 0  # offloaded
    buffers: float = 0  # gathered weights and gradients on their way
    casts: float = 0  # autocast's copies of the weights, kept for the backward
    freed: float = 0  # the part of `gradients` that is absent in the first forward of an update
    sent: float = 0  # in an update
    moved: float = 0  # to and from the host, in an update

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def state(self) -> float:
        return self.weights + self.gradients + self.optimizer


def footprint(
    config: BackendConfig, sizes: Sizes, ranks: int, group: int, mixed: bool, rounds: int, gather_once: bool = False
) -> Footprint:
    """`group` ranks share a copy under hsdp, `mixed` is 16-bit precision, and `rounds` are micro-batches for a rank."""
    backend, total, trained = config.name, sizes.total, sizes.trainable
    wanted = config.half_weights
    if wanted is None:
        wanted = total >= HALF_WEIGHTS_FROM and not sizes.needs_fp32
    half = mixed and wanted and bool(trained)
    slots = trained * (sizes.slot_bytes + 4 * sizes.ema)
    ring, casts = (ranks - 1) / ranks, max(0, sizes.width - 2) * total * mixed
    if backend.startswith("zero") and trained:
        stage = min(int(backend[4]), 3 if sizes.shard else 2)
        half = half and (stage > 1 or rounds == 1 or bool(config.half_weights))
        return _zero(stage, config, sizes, ranks, half, mixed, rounds, gather_once)
    if not sizes.shard or backend.startswith("ddp"):
        spread = ranks if backend == "ddp-zero1" else 1
        return Footprint(
            weights=sizes.width * total,
            gradients=4 * trained,
            optimizer=trained * (sizes.slot_bytes / spread + 4 * sizes.ema),
            buffers=4 * sizes.tensor * bool(trained),
            casts=casts,
            freed=4 * trained * (ranks == 1),
            sent=(3 if spread > 1 else 2) * 4 * trained * ring,
        )
    shards, width = group if backend == "hsdp" else ranks, 2 if half else sizes.width
    # A block in use and the next one, each with its buffer, and a gradient with the copy that is reduced.
    gathered = (
        total + sizes.block if gather_once or not config.reshard_after_forward else 3 * sizes.block + sizes.outside
    )
    buffers = width * gathered + bool(trained) * (width + 4) * max(sizes.block, sizes.outside)
    gathers = 1 if gather_once else (2 if config.reshard_after_forward else 1) * rounds
    sent = (gathers * width * total + rounds * 4 * trained) * (shards - 1) / shards
    sent += 8 * trained / shards * (1 - shards / ranks)  # between hsdp's groups
    weights, casts = sizes.width * total / shards, casts * (not half)
    if backend.endswith("offload") and config.offload_parameters:
        moved = (gathers * 4 * total + rounds * 4 * trained) / shards
        return Footprint(
            host=weights + (4 * trained + slots) / shards, buffers=buffers, casts=casts, sent=sent, moved=moved
        )
    gradients = 4 * trained / shards
    return Footprint(weights, gradients, slots / shards, 0, buffers, casts, gradients, sent)


def keys_left_out(config: BackendConfig) -> list[str]:
    """The keys of a DeepSpeed file that size its memory, and that `footprint` has no arithmetic for."""
    given = tuning(config.deepspeed_config) if isinstance(config.deepspeed_config, dict) else {}
    sizes = [key for key, value in given.items() if type(value) is int]
    return [key.removeprefix(f"{ZERO}.") for key in sizes if key != f"{ZERO}.reduce_bucket_size"]


def _zero(
    stage: int, config: BackendConfig, sizes: Sizes, ranks: int, half: bool, mixed: bool, rounds: int, gather_once: bool
) -> Footprint:
    gathers = 1 if gather_once else 2 * rounds
    total, trained, width, ring = sizes.total, sizes.trainable, 2 if half else 4, (ranks - 1) / ranks
    bucket, casts = _bucket(config, sizes), 2 * total * (mixed and not half)
    optimizer = trained * (4 + sizes.slot_bytes + 4 * sizes.ema) / ranks
    if stage == 3:
        weights, gradients, freed = width * total / ranks, 4 * trained / ranks, 0.0
        buffers: float = (2 * width + 4) * bucket + 2 * width * sizes.tensor
        buffers += width * total if gather_once else 0
        sent = (gathers * width * total + rounds * 4 * trained) * ring
    else:
        weights, gradients = width * total, width * trained if stage == 1 else 4 * trained / ranks
        freed, buffers = gradients, 8 * bucket + 4 * trained / ranks  # the step flattens its gradients into a copy
        sent = (8 * (rounds if stage == 2 else 1) + width) * trained * ring
    if not config.name.endswith("offload"):
        return Footprint(weights, gradients, optimizer, 0, buffers, casts, freed, sent)
    away = weights if stage == 3 and config.offload_parameters else 0
    host = optimizer + gradients + away
    moved = rounds * gradients + width * total / ranks + gathers * away
    return Footprint(weights - away, gradients * (stage == 3), 0, host, buffers, casts, 0, sent, moved)


def _bucket(config: BackendConfig, sizes: Sizes) -> int:
    """In elements. DeepSpeed allocates a bucket whole, however small the model."""
    given = tuning(config.deepspeed_config) if isinstance(config.deepspeed_config, dict) else {}
    if f"{ZERO}.reduce_bucket_size" in given:
        return given[f"{ZERO}.reduce_bucket_size"]
    if config.bucket_mb:
        return int(config.bucket_mb * 2**20 / 4)
    return zero_bucket(sizes.total, sizes.block or sizes.total)
