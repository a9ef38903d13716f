"""Which backend and micro-batch size fit in a device's memory, and which of those is likely the fastest."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

from scaletrain.backends import check_support, shards_frozen
from scaletrain.backends.footprint import Footprint, Sizes, footprint, keys_left_out
from scaletrain.config.loading import Source, load_config
from scaletrain.config.schema import BACKEND_KEYS, BackendConfig, BackendName, Config
from scaletrain.config.units import parse_bytes
from scaletrain.distributed.device import DTYPES, capacity, resolve_precision
from scaletrain.distributed.world import World
from scaletrain.errors import OutOfMemory, UsageError
from scaletrain.launch.subprocesses import Note, run_in_subprocesses
from scaletrain.reporting.console import human_bytes
from scaletrain.seeds import seed_all
from scaletrain.task import Task
from scaletrain.tools.tracing import Survey, survey
from scaletrain.trainer.tasks import build_task

USABLE = 0.9  # of the memory; the rest is for the driver, NCCL and fragmentation
_NODE = 8  # ranks
# These only rank the settings. They are round figures for a recent GPU, its network, its bus and its host.
_FLOPS = {False: 5e13, True: 4e14}  # by whether the precision is 16 bits
_NETWORK, _BUS, _HOST = 5e10, 2e10, 1e10  # bytes a second
_ROUND_SECONDS = 0.005


def plan(
    config: Source | Sequence[Source] | None = None,
    task: Task | type[Task] | None = None,
    *,
    ranks: int = 1,
    memory: int | str | None = None,
    params: float | None = None,
    precision: str | None = None,
) -> dict[str, Any]:
    """For each backend, the bytes on a rank and what fits. With `memory`, "recommended" holds the settings to use.

    Args:
        memory: Of one device, in bytes or as in "80GB".
        params: In place of a config, the size of a model under AdamW. Activations are then unknown.
        precision: In place of the config's.
    """
    budget = parse_bytes(memory) if isinstance(memory, str) else memory
    if ranks < 1 or (config is None) == (params is None) or not 1 <= (1 if params is None else params) < 1e18:
        raise UsageError("A plan needs 1 or more ranks, and either a config or a positive number of parameters.")
    if config is None:
        total = int(params or 0)
        model = Survey({"model": Sizes(total, total, total // 32, total // 32, total // 128, slot_bytes=8)}, {})
        return lay_out(model, ranks, ranks, precision not in (None, "fp32"), budget)
    loaded = load_config(config, [f"precision={precision}"] if precision else [], ranks)
    return run_in_subprocesses(lambda _: plan_here(loaded, task, ranks, budget), nproc=1).result()


def with_backend(config: Config, task: Task | type[Task] | None, nproc: int | None = None) -> Config:
    """Resolve `"backend": "auto"`. Under a launcher, every rank calls this."""
    if config.backend.name != "auto":
        return config

    def choose(note: Note) -> dict[str, Any]:
        world = World(config.watchdog)
        budget = min(world.all_gather(capacity(world.device, world.local_size)))
        resolved = config.model_copy(update={"precision": resolve_precision(config.precision, world.device)})
        if choice := plan_here(resolved, task, world.size, budget, binding=True)["recommended"]:
            return choice
        raise OutOfMemory(f"backend: by the plan, no backend fits in {human_bytes(budget)}. See `scaletrain plan`.")

    choice = run_in_subprocesses(choose, nproc).result()
    if config.micro_batch_size:
        choice.pop("micro_batch_size", None)
    if "activation_checkpointing" in config.model_fields_set:
        del choice["activation_checkpointing"]
    return noted(config, choice | {"backend": BackendConfig.model_validate(choice["backend"])}, "the planner chose")


def noted(config: Config, changes: dict[str, Any], reason: str) -> Config:
    """A copy with `changes`, which the start-up summary lists."""
    copy = config.model_copy(update=changes)
    notes = [f"{key} = {json.dumps(getattr(value, 'name', value))}, as {reason}" for key, value in changes.items()]
    copy._adopted = [*(config._adopted or ()), *notes]
    return copy


def plan_here(
    config: Config, task: Task | type[Task] | None, ranks: int, budget: float | None, binding: bool = False
) -> dict[str, Any]:
    """If `binding`, the recommendation keeps the micro-batch size and the checkpointing that the config sets."""
    seed_all(config.seed)
    found = survey(build_task(config, task), config, DTYPES[config.precision.replace("auto", "bf16")])
    fixed = config.micro_batch_size if isinstance(config.micro_batch_size, int) else None
    if binding and "activation_checkpointing" in config.model_fields_set:
        recompute = bool(config.activation_checkpointing)
        found = replace(found, activations={recompute: found.activations.get(recompute, found.activations[False])})
    mixed = config.precision != "fp32"
    once = config.gather_once if "gather_once" in config.model_fields_set else None
    lay_out_with = partial(
        lay_out, found, ranks, config.batch_size, mixed, budget, gather_once=once, own=config.backend
    )
    if not (config.micro_batch_tokens and found.longest):
        return lay_out_with(fixed, keep_micro=binding and bool(fixed))
    fixed = min(fixed or config.batch_size, max(1, int(config.micro_batch_tokens // found.longest)))
    report = lay_out_with(fixed, keep_micro=True)
    (report.get("recommended") or {}).pop("micro_batch_size", None)  # it would hold back the shorter examples
    return report


def lay_out(
    found: Survey,
    ranks: int,
    batch: int,
    mixed: bool,
    budget: float | None,
    micro: int | None = None,
    keep_micro: bool = False,
    gather_once: bool | None = None,
    own: BackendConfig | None = None,
) -> dict[str, Any]:
    """`gather_once` is the config's choice, or None to leave it to the plan. `own` is the config's backend."""
    share = -(-batch // ranks)
    micro = min(micro or share, share)
    report: dict[str, Any] = {}
    candidates: list[tuple[float, dict[str, Any]]] = []
    for name in get_args(BackendName):
        backend = _tuned(name, own or BackendConfig())
        layout = _Layout(found, backend, ranks, share, mixed, bool(gather_once))
        report[name] = entry = layout.figures(micro)
        for recompute in found.activations:
            figures = layout.activations(micro, recompute)
            if budget is not None:
                figures["largest_micro_batch"] = layout.largest(recompute, USABLE * budget)
            entry["with_checkpointing" if recompute else "without_checkpointing"] = figures
        refusal = _refusal(found, backend, ranks)
        if refusal:
            entry["refused"] = refusal
        elif budget is not None:
            layouts = [layout, replace(layout, gather_once=True)] if gather_once is None else [layout]
            for variant in layouts:
                candidates += variant.choices(USABLE * budget, micro if keep_micro else None)
    if budget is not None:
        # Of equally fast ones the first wins, which is the simplest.
        report["recommended"] = min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
    notes = list(_notes(found, own or BackendConfig()))
    return report | ({"note": " ".join(notes)} if notes else {})


def _tuned(name: str, own: BackendConfig) -> BackendConfig:
    """The backend `name`, with those of the config's tuning keys that it understands."""
    keys = BACKEND_KEYS[name] | ({"deepspeed_config"} if name == own.name else set())
    return BackendConfig.model_validate(own.model_dump(include=keys, exclude_defaults=True) | {"name": name})


def _notes(found: Survey, own: BackendConfig) -> Iterator[str]:
    if found.allocated:
        yield "The step needs real values, so the models were built."
    left_out = keys_left_out(own)
    if left_out:
        yield f"The figures leave out the effect of {', '.join(left_out)}."


def evened(size: int, share: int) -> int:
    """The smallest micro-batch that needs no more rounds than `size` does."""
    return -(-share // -(-share // size))


def _refusal(found: Survey, backend: BackendConfig, ranks: int) -> str | None:
    if ranks % (backend.group_size or 1):
        return f"backend.group_size: {backend.group_size} does not divide the {ranks} ranks. Set one that does."
    try:
        for part, optimizer in found.optimizers:
            check_support(backend, part, optimizer)
    except UsageError as error:
        return str(error)
    return None


@dataclass(frozen=True)
class _Layout:
    """A task on one backend. `share` is a rank's part of the batch."""

    found: Survey
    backend: BackendConfig
    ranks: int
    share: int
    mixed: bool
    gather_once: bool

    def choices(self, budget: float, micro: int | None) -> Iterator[tuple[float, dict[str, Any]]]:
        """The settings that fit, each with the likely seconds of a step. Without `micro`, the plan picks a size."""
        name, keys = self.backend.name, self.backend.model_dump(exclude={"name"}, exclude_defaults=True)
        settings: dict[str, Any] = {"backend": {"name": name} | keys if keys else name}
        if self.gather_once:
            settings["gather_once"] = True
        for recompute in self.found.activations:
            largest = self.largest(recompute, budget)
            if largest >= (micro or 1):
                size = micro or evened(largest, self.share)
                choice = settings | {"activation_checkpointing": recompute, "micro_batch_size": size}
                yield self.seconds(size, recompute), choice
        if not self.found.activations and self.peak(1, False) <= budget:
            yield self.seconds(1, False), settings

    def parts(self, micro: int) -> dict[str, Footprint]:
        ranks, rounds, parts = self.ranks, -(-self.share // micro), {}
        group = _NODE if ranks > _NODE and not ranks % _NODE else ranks // 2 if ranks > 2 and not ranks % 2 else ranks
        group = min(self.backend.group_size or group, ranks)
        for owner, sizes in self.found.sizes.items():
            backend = self.backend
            if not sizes.trainable and not shards_frozen(backend, ranks):
                backend = BackendConfig()
            parts[owner] = footprint(backend, sizes, ranks, group, self.mixed, rounds, self.gather_once)
        return parts

    def total(self, micro: int) -> Footprint:
        return sum(self.parts(micro).values(), Footprint())

    def traffic(self, micro: int, kind: str) -> float:
        updates = self.found.updates or {}
        return sum(getattr(part, kind) * max(1, updates.get(owner, 1)) for owner, part in self.parts(micro).items())

    def figures(self, micro: int) -> dict[str, Any]:
        total, trained = self.total(micro), [sizes for sizes in self.found.sizes.values() if sizes.trainable]
        figures = {
            name: getattr(total, name) for name in ("state", "weights", "gradients", "optimizer", "buffers", "host")
        }
        figures["communicated"] = self.traffic(micro, "sent")
        figures["checkpoint"] = sum(4 * own.total + own.trainable * (own.slot_bytes + 4 * own.ema) for own in trained)
        figures["save_buffer"] = figures["checkpoint"] / self.ranks
        return {f"{name}_bytes": round(size) for name, size in figures.items()}

    def activations(self, micro: int, recompute: bool) -> dict[str, int]:
        activations = round(micro * self.found.activations[recompute])
        return {
            "micro_batch_size": micro,
            "activation_bytes": activations,
            "peak_bytes": round(self.peak(micro, recompute)),
        }

    def peak(self, micro: int, recompute: bool) -> float:
        total = self.total(micro)
        activations = micro * self.found.activations.get(recompute, 0) + total.casts * (not recompute)
        absent = total.freed if micro >= self.share else 0  # gradients then grow as the activations go
        return total.state + total.buffers + max(0, activations - absent) + self.share * self.found.kept

    def largest(self, recompute: bool, budget: float) -> int:
        low, high = 0, self.share
        while self.peak(high, recompute) > budget and high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.peak(middle, recompute) <= budget else (low, middle)
        return high if self.peak(high, recompute) <= budget else low

    def seconds(self, micro: int, recompute: bool) -> float:
        compute = self.share * self.found.flops / _FLOPS[self.mixed] + _ROUND_SECONDS * -(-self.share // micro)
        waits = self.traffic(micro, "sent") / _NETWORK + self.traffic(micro, "moved") / _BUS
        return compute * (4 / 3 if recompute else 1) + waits + self.total(micro).host / _HOST
