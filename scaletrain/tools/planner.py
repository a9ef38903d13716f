"""Which backend and micro-batch size fit in a device's memory, and which of those is likely the fastest."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from scaletrain.backends import check_support
from scaletrain.backends.footprint import Sizes, keys_left_out
from scaletrain.config.backends import BACKENDS
from scaletrain.config.loading import Source, load_config
from scaletrain.config.schema import BackendConfig, Config
from scaletrain.config.units import parse_bytes
from scaletrain.distributed.device import DTYPES, capacity, resolve_precision
from scaletrain.distributed.mesh import Mesh
from scaletrain.distributed.world import World
from scaletrain.errors import OutOfMemory, UsageError
from scaletrain.launch.subprocesses import Note, run_in_subprocesses
from scaletrain.reporting.console import human_bytes
from scaletrain.seeds import seed_all
from scaletrain.task import Task
from scaletrain.tools.estimates import Candidate, Estimate
from scaletrain.tools.tracing import Survey, survey
from scaletrain.trainer.tasks import build_task

USABLE = 0.9  # of the memory; the rest is for the driver, NCCL and fragmentation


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
    if isinstance(memory, str):
        memory = parse_bytes(memory)
    config_alone = config is not None and params is None
    size_alone = config is None and params is not None and 1 <= params < 1e18
    if ranks < 1 or not (config_alone or size_alone):
        raise UsageError("A plan needs 1 or more ranks, and either a config or a positive number of parameters.")
    if config is None:
        mixed = precision not in (None, "fp32")
        return lay_out(_typical_model(int(params or 0)), ranks, batch=ranks, mixed=mixed, budget=memory)
    overrides = []
    if precision:
        overrides.append(f"precision={precision}")
    loaded = load_config(config, overrides, ranks)
    return run_in_subprocesses(lambda _: plan_here(loaded, task, ranks, memory), nproc=1).result()


def _typical_model(total: int) -> Survey:
    """A transformer of `total` parameters under AdamW, with unknown activations."""
    sizes = Sizes(total, trainable=total, block=total // 32, outside=total // 32, tensor=total // 128, slot_bytes=8)
    return Survey({"model": sizes}, activations={})


def with_backend(config: Config, task: Task | type[Task] | None, nproc: int | None = None) -> Config:
    """Resolve `"backend": "auto"`. Under a launcher, every rank calls this."""
    if config.backend.name != "auto":
        return config

    def choose(note: Note) -> dict[str, Any]:
        world = World(config.watchdog)
        budget = min(world.all_gather(capacity(world.device, world.local_size)))
        resolved = config.model_copy(update={"precision": resolve_precision(config.precision, world.device)})
        choice = plan_here(resolved, task, world.size, budget, binding=True)["recommended"]
        if choice:
            return choice
        raise OutOfMemory(f"backend: by the plan, no backend fits in {human_bytes(budget)}. See `scaletrain plan`.")

    choice = run_in_subprocesses(choose, nproc).result()
    if config.micro_batch_size:
        choice.pop("micro_batch_size", None)
    if "activation_checkpointing" in config.model_fields_set:
        del choice["activation_checkpointing"]
    choice["backend"] = BackendConfig.model_validate(choice["backend"])
    return noted(config, choice, "the planner chose")


def noted(config: Config, changes: dict[str, Any], reason: str) -> Config:
    """A copy with `changes`, which the start-up summary lists."""
    notes = list(config._adopted or ())
    for key, value in changes.items():
        shown = getattr(value, "name", value)  # a backend's name stands for its section
        notes.append(f"{key} = {json.dumps(shown)}, as {reason}")
    copy = config.model_copy(update=changes)
    copy._adopted = notes
    return copy


def plan_here(
    config: Config, task: Task | type[Task] | None, ranks: int, budget: float | None, binding: bool = False
) -> dict[str, Any]:
    """`plan`, in this process.

    If `binding`, the recommendation keeps the micro-batch size and the checkpointing that the config sets.
    """
    seed_all(config.seed)
    with config._origins.located():
        found = survey(build_task(config, task), config, DTYPES[config.precision.replace("auto", "bf16")])
    if binding and "activation_checkpointing" in config.model_fields_set:
        recompute = bool(config.activation_checkpointing)
        activations = found.activations.get(recompute, found.activations[False])
        found = replace(found, activations={recompute: activations})
    gather_once = None
    if "gather_once" in config.model_fields_set:
        gather_once = config.gather_once
    micro = None
    if isinstance(config.micro_batch_size, int):
        micro = config.micro_batch_size

    limited_by_tokens = False
    if config.micro_batch_tokens and found.longest:
        limited_by_tokens = True
        longest_that_fit = max(1, int(config.micro_batch_tokens // found.longest))
        micro = min(micro or config.batch_size, longest_that_fit)

    report = lay_out(
        found,
        ranks,
        config.batch_size,
        mixed=config.precision != "fp32",
        budget=budget,
        micro=micro,
        keep_micro=limited_by_tokens or (binding and bool(micro)),
        gather_once=gather_once,
        own=config.backend,
    )
    if limited_by_tokens and report.get("recommended"):
        report["recommended"].pop("micro_batch_size", None)  # it would hold back the shorter examples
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
    """The plan's report for a traced task.

    Args:
        mixed: Whether it runs in mixed precision.
        budget: The bytes of one device. Without it, nothing is recommended.
        micro: The micro-batch size that the figures are for. Default: a rank's whole share.
        keep_micro: Recommend no other size.
        gather_once: The config's choice, or None to leave it to the plan.
        own: The config's backend.
    """
    configured = own or BackendConfig()
    share = math.ceil(batch / ranks)
    micro = min(micro or share, share)
    required_micro = micro if keep_micro else None
    report: dict[str, Any] = {}
    candidates: list[Candidate] = []
    for name in BACKENDS:
        backend = _tuned(name, configured)
        estimate = Estimate(found, backend, ranks, share, mixed, bool(gather_once))
        report[name] = _entry(estimate, micro, budget)
        refusal = _refusal(found, backend, ranks)
        if refusal:
            report[name]["refused"] = refusal
        elif budget is not None:
            candidates += estimate.candidates(USABLE * budget, required_micro)
            if gather_once is None:
                candidates += replace(estimate, gather_once=True).candidates(USABLE * budget, required_micro)
    if budget is not None:
        report["recommended"] = _fastest(candidates)
    notes = list(_notes(found, configured))
    if notes:
        report["note"] = " ".join(notes)
    return report


def _entry(estimate: Estimate, micro: int, budget: float | None) -> dict[str, Any]:
    """One backend's figures in the report."""
    entry = estimate.state_figures(micro)
    for recompute in estimate.survey.activations:
        figures = estimate.activation_figures(micro, recompute)
        if budget is not None:
            figures["largest_micro_batch"] = estimate.largest_micro_batch(recompute, USABLE * budget)
        if recompute:
            entry["with_checkpointing"] = figures
        else:
            entry["without_checkpointing"] = figures
    return entry


def _fastest(candidates: list[Candidate]) -> dict[str, Any] | None:
    """Of equally fast ones the first wins, which is the simplest."""
    if not candidates:
        return None
    return min(candidates, key=lambda candidate: candidate.seconds).settings


def _tuned(name: str, configured: BackendConfig) -> BackendConfig:
    """The backend `name`, with those of the config's tuning keys that it understands."""
    keys = set(BACKENDS[name].keys)
    if name == configured.name:
        keys.add("deepspeed_config")
    tuning = configured.model_dump(include=keys, exclude_defaults=True)
    return BackendConfig.model_validate(tuning | {"name": name})


def _notes(found: Survey, configured: BackendConfig) -> Iterator[str]:
    if found.allocated:
        yield "The step needs real values, so the models were built."
    left_out = keys_left_out(configured)
    if left_out:
        yield f"The figures leave out the effect of {', '.join(left_out)}."


def _refusal(found: Survey, backend: BackendConfig, ranks: int) -> str | None:
    """Why `backend` can't train this task, if it can't."""
    try:
        Mesh(rank=0, ranks=ranks).hybrid(backend.group_size, node_size=ranks)  # raises for a group that doesn't fit
        for part, optimizer in found.optimizers:
            check_support(backend, part, optimizer)
    except UsageError as error:
        return str(error)
    return None
