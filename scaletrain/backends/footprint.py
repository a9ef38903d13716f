"""What each backend keeps in memory and sends, by arithmetic on a model's sizes."""

from dataclasses import astuple, dataclass, replace
from typing import Any

from scaletrain.backends.engine import HALF_WEIGHTS_FROM
from scaletrain.backends.optimizers.owners_load import owners_load
from scaletrain.backends.parts import OptimizerPlan, Part
from scaletrain.config.adoption.deepspeed_keys import ZERO, tuning
from scaletrain.config.backends import BACKENDS
from scaletrain.config.schema import BackendConfig
from scaletrain.distributed.mesh import Mesh

MIN_BUCKET = 2**22  # elements
_MAX_BUCKET = 2**27
_BUCKET_KEY = f"{ZERO}.reduce_bucket_size"


def zero_bucket(total: int, block: int) -> int:
    """The elements of ZeRO's gradient bucket, for a model of `total` whose largest block has `block`."""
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
    branching: bool = False
    penalised: bool = False  # a loss calls autograd.grad through it, which keeps it gathered
    teacher: bool = False  # it has no optimizer, but checkpoints hold it
    quantized_bytes: float = 0  # of weights that are not in `total`, and that every rank holds whole
    sliced: int = 0  # in the blocks' layers that tensor parallelism splits
    sliced_frozen: int = 0  # those of them that don't train

    def on_tensor_rank(self, tensor: int) -> "Sizes":
        """What one of `tensor` ranks runs. The split layers are taken to be spread evenly over the blocks."""
        in_blocks = max(1, self.total - self.outside)
        if self.sliced <= tensor * (in_blocks - self.sliced):  # the engine then keeps the blocks whole
            return replace(self, sliced=0, sliced_frozen=0)
        gone = self.sliced - self.sliced // tensor
        gone_frozen = self.sliced_frozen - self.sliced_frozen // tensor
        return replace(
            self,
            total=self.total - gone,
            trainable=max(0, self.trainable - gone + gone_frozen),
            block=self.block - self.block * gone // in_blocks,
        )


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
    stepping: float = 0  # whole tensors during the optimizer's step, when the buffers and activations are gone

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def state(self) -> float:
        return self.weights + self.gradients + self.optimizer


def footprint(
    config: BackendConfig, sizes: Sizes, mesh: Mesh, mixed: bool, rounds: int, gather_once: bool = False
) -> Footprint:
    """`mesh` has hsdp's copies, `mixed` is 16-bit precision, and `rounds` are micro-batches for a rank."""
    kind = BACKENDS[config.name]
    ranks = mesh.ranks
    if kind.engine == "zero" and sizes.trainable:
        return _zero(config, sizes, ranks, mixed, rounds, gather_once)
    if kind.engine == "ddp" or not sizes.shard:
        return _replicated(config, sizes, ranks, mixed)
    return _fsdp(config, sizes, mesh, mixed, rounds, gather_once)


def has_half_weights(config: BackendConfig, sizes: Sizes, mixed: bool, rounds: int) -> bool:
    """Whether the forward runs on 16-bit weights, rather than on fp32 ones under autocast."""
    kind = BACKENDS[config.name]
    if kind.engine == "ddp" or (kind.engine == "fsdp" and not sizes.shard):
        return False
    exact_sums = kind.stage > 1 or rounds == 1
    return wants_half_weights(config, sizes, mixed) and (exact_sums or bool(config.half_weights))


def with_owners(
    config: BackendConfig, sizes: Sizes, part: Part, plan: OptimizerPlan, ranks: int
) -> tuple[Sizes, Footprint]:
    """`sizes` without the state of the tensors that are stepped whole, and what those add on the fullest rank."""
    kind = BACKENDS[config.name]
    replicated = kind.engine == "ddp" or (kind.engine == "fsdp" and not sizes.shard)
    spread_state = kind.engine == "ddp" and kind.shards_optimizer_state
    groups = plan.not_elementwise()
    if replicated:
        groups = plan.worth_spreading(spread_state)
    if not groups:
        return sizes, Footprint()
    shapes = {name: tuple(parameter.shape) for name, parameter in part.parameters().items()}
    load = owners_load(plan, groups, shapes, ranks)
    others = replace(sizes, slot_bytes=load.other_slot_bytes)
    if spread_state:  # which sends the stepped weights in any case
        return others, Footprint(optimizer=load.state)
    if replicated:
        return others, Footprint(optimizer=load.state, sent=load.total * _share_sent(ranks))

    held = 2 * max(load.kept, load.bucket)  # with the gradients
    messages = 0
    if ranks > 1:
        messages = 2 * load.bucket  # on their way out, and in
    sent = 3 * load.total / ranks * _share_sent(ranks)  # weights and gradients there, and weights back
    if kind.offload:
        return others, Footprint(host=load.state + held, stepping=messages, sent=sent, moved=2 * sent)
    return others, Footprint(optimizer=load.state, buffers=load.kept, stepping=held + messages, sent=sent)


def deepspeed_tuning(config: BackendConfig) -> dict[str, Any]:
    """The tuning keys of the user's DeepSpeed file, if there is one, by their dotted paths."""
    if isinstance(config.deepspeed_config, dict):
        return tuning(config.deepspeed_config)
    return {}


def keys_left_out(config: BackendConfig) -> list[str]:
    """The keys of a DeepSpeed file that size its memory, and that `footprint` has no arithmetic for."""
    sizes = [key for key, value in deepspeed_tuning(config).items() if type(value) is int]
    return [key.removeprefix(f"{ZERO}.") for key in sizes if key != _BUCKET_KEY]


def _replicated(config: BackendConfig, sizes: Sizes, ranks: int, mixed: bool) -> Footprint:
    kind = BACKENDS[config.name]
    trained = sizes.trainable
    state_shards = 1
    if kind.engine == "ddp" and kind.shards_optimizer_state:
        state_shards = ranks
    trips = 2  # round the ring, for an all-reduce
    if state_shards > 1:
        trips = 3  # the stepped weights are sent too
    buffers: float = 0
    if trained:
        buffers = max(4 * sizes.tensor, _waiting_gradients(sizes, 4))
    freed = 0
    if ranks == 1:  # DDP would keep its buckets
        freed = 4 * trained
    return Footprint(
        weights=sizes.width * sizes.total,
        gradients=4 * trained,
        optimizer=trained * (sizes.slot_bytes / state_shards + _ema_bytes(sizes)),
        buffers=buffers,
        casts=_autocast_bytes(sizes, mixed),
        freed=freed,
        sent=trips * 4 * trained * _share_sent(ranks),
    )


def _fsdp(config: BackendConfig, whole: Sizes, mesh: Mesh, mixed: bool, rounds: int, gather_once: bool) -> Footprint:
    sizes = whole.on_tensor_rank(mesh.tensor_size)
    shards = _shards(sizes, mesh)
    total = sizes.total
    trained = sizes.trainable
    width = sizes.width  # of a gathered weight
    casts = _autocast_bytes(sizes, mixed)
    if has_half_weights(config, whole, mixed, rounds):
        width = 2
        casts = 0

    # A block in use and the next one, each with its buffer, and a gradient with the copy that is reduced.
    gathered = 3 * sizes.block + sizes.outside
    if gather_once or sizes.penalised or not config.reshard_after_forward:
        gathered = total + sizes.block
    buffers = width * gathered + _waiting_gradients(sizes, width)
    if trained:
        buffers += (width + 4) * max(sizes.block, sizes.outside)

    if gather_once:
        gathers = 1
    elif config.reshard_after_forward:
        gathers = 2 * rounds
    else:
        gathers = rounds
    sent = (gathers * width * total + rounds * 4 * trained) * (shards - 1) / shards
    sent += 8 * trained / shards * _share_sent(mesh.replicate_size)  # between hsdp's groups

    weights = sizes.width * total / shards
    state = trained * (sizes.slot_bytes + _ema_bytes(sizes))
    if BACKENDS[config.name].offload and config.offload_parameters:
        host = weights + (4 * trained + state) / shards
        moved = (gathers * 4 * total + rounds * 4 * trained) / shards
        return Footprint(host=host, buffers=buffers, casts=casts, sent=sent, moved=moved)
    gradients = 4 * trained / shards
    return Footprint(weights, gradients, state / shards, buffers=buffers, casts=casts, freed=gradients, sent=sent)


def _shards(sizes: Sizes, mesh: Mesh) -> float:
    """How many times what a rank runs exceeds what it stores. All but the split blocks span the tensor axis too."""
    if not sizes.sliced or mesh.tensor_size == 1:
        return mesh.shard_size * mesh.tensor_size
    stored = sizes.total - sizes.outside + sizes.outside / mesh.tensor_size
    return mesh.shard_size * sizes.total / stored


def _zero(config: BackendConfig, sizes: Sizes, ranks: int, mixed: bool, rounds: int, gather_once: bool) -> Footprint:
    kind = BACKENDS[config.name]
    total = sizes.total
    trained = sizes.trainable
    stage = kind.stage
    if not sizes.shard:
        stage = min(stage, 2)
    width = 4
    casts = 0
    if has_half_weights(config, sizes, mixed, rounds):
        width = 2
    elif mixed:
        casts = 2 * total
    gathers = 2 * rounds
    if gather_once:
        gathers = 1
    bucket = _bucket(config, sizes)
    optimizer = trained * (4 + sizes.slot_bytes + _ema_bytes(sizes)) / ranks

    gradients = 4 * trained / ranks
    kept_gathered = 0
    if stage == 3:
        weights = width * total / ranks
        freed = 0.0
        buffers: float = (2 * width + 4) * bucket + 2 * width * sizes.tensor
        if sizes.branching and ranks > 1:  # it is gathered as FSDP would, and a unit's gradients wait for each other
            buffers = 4 * bucket + width * (4 * sizes.block + 2 * sizes.outside)
        if gather_once or sizes.penalised:
            kept_gathered = width * total
        sent = (gathers * width * total + rounds * 4 * trained) * _share_sent(ranks)
    else:
        reductions = rounds
        if stage == 1:
            gradients = width * trained
            reductions = 1
        weights = width * total
        freed = gradients
        buffers = 8 * bucket + 4 * trained / ranks  # the step flattens its gradients into a copy
        sent = (8 * reductions + width) * trained * _share_sent(ranks)
    in_backward = 4 * bucket + _waiting_gradients(sizes, width)
    buffers = kept_gathered + max(buffers, in_backward)
    if not kind.offload:
        return Footprint(weights, gradients, optimizer, buffers=buffers, casts=casts, freed=freed, sent=sent)

    weights_on_host: float = 0
    gradients_on_device: float = 0
    if stage == 3:
        gradients_on_device = gradients
        if config.offload_parameters:
            weights_on_host = weights
    return Footprint(
        weights=weights - weights_on_host,
        gradients=gradients_on_device,
        host=optimizer + gradients + weights_on_host,
        buffers=buffers,
        casts=casts,
        sent=sent,
        moved=rounds * gradients + width * total / ranks + gathers * weights_on_host,
    )


def _waiting_gradients(sizes: Sizes, width: float) -> float:
    """Under a gradient penalty, autograd holds each weight's whole gradient until its second part has arrived."""
    if not sizes.penalised:
        return 0
    return width * sizes.trainable


def wants_half_weights(config: BackendConfig, sizes: Sizes, mixed: bool) -> bool:
    """Whether it gets 16-bit weights on a backend that has them."""
    if not mixed or not sizes.trainable:
        return False
    if config.half_weights is not None:
        return config.half_weights
    return sizes.total >= HALF_WEIGHTS_FROM and not sizes.needs_fp32


def _autocast_bytes(sizes: Sizes, mixed: bool) -> float:
    """Weights that are stored in 16 bits need no copy."""
    if not mixed:
        return 0
    return max(0, sizes.width - 2) * sizes.total


def _ema_bytes(sizes: Sizes) -> int:
    """For each trainable element."""
    if sizes.ema:
        return 4
    return 0


def _share_sent(ranks: int) -> float:
    """The share of a tensor that each rank sends in one trip round a ring: an all-gather or a reduce-scatter."""
    return (ranks - 1) / ranks


def _bucket(config: BackendConfig, sizes: Sizes) -> int:
    """In elements. DeepSpeed allocates a bucket whole, however small the model."""
    given = deepspeed_tuning(config)
    if _BUCKET_KEY in given:
        return given[_BUCKET_KEY]
    if config.bucket_mb:
        return int(config.bucket_mb * 2**20 / 4)
    return zero_bucket(sizes.total, sizes.block or sizes.total)
