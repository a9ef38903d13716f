"""Which layout, backend and micro-batch size fit in a device's memory, and which of those is likely the fastest."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from scaletrain.backends.footprint import keys_left_out
from scaletrain.config.backends import BACKENDS
from scaletrain.config.loading import Source, load_config
from scaletrain.config.schema import BackendConfig, Config
from scaletrain.config.sections.parallel import ParallelConfig
from scaletrain.config.units import parse_bytes
from scaletrain.distributed.device import DTYPES, capacity, resolve_precision
from scaletrain.distributed.mesh import Mesh
from scaletrain.distributed.world import World
from scaletrain.errors import OutOfMemory, UsageError
from scaletrain.launch.subprocesses import Note, run_in_subprocesses
from scaletrain.reporting.console import human_bytes
from scaletrain.seeds import seed_all
from scaletrain.task import Task
from scaletrain.tools.estimates import Estimate
from scaletrain.tools.layouts.choice import parallel_section, usual_node_size
from scaletrain.tools.layouts.search import Search
from scaletrain.tools.layouts.trial import failure_of_trial
from scaletrain.tools.layouts.typical import Shape, typical_model
from scaletrain.tools.tracing import Survey, survey
from scaletrain.trainer.tasks import build_task

USABLE = 0.9  # of the memory; the rest is for the driver, NCCL and fragmentation
_LONGEST = 2**22  # tokens, of which the trace really holds a few rows


def plan(
    config: Source | Sequence[Source] | None = None,
    task: Task | type[Task] | None = None,
    *,
    ranks: int = 1,
    memory: int | str | None = None,
    params: float | None = None,
    precision: str | None = None,
    sequence_length: int | None = None,
    batch_size: int | None = None,
    parallel: Mapping[str, int] | None = None,
    node_size: int | None = None,
) -> dict[str, Any]:
    """For each backend, the bytes on a rank and what fits. With `memory`, "recommended" holds the settings to use.

    Args:
        memory: Of one device, in bytes or as in "80GB".
        params: In place of a config, the size of a Llama under AdamW. Its activations need `sequence_length`.
        precision: In place of the config's.
        sequence_length: Plan for examples of so many tokens, whatever the data has.
        batch_size: In place of the config's. With `params`, the default is one example for each group of ranks.
        parallel: In place of the config's, as in `{"context": 4}`. Without either, the plan picks the layout.
        node_size: The ranks of a node. Default: up to 8.
    """
    if isinstance(memory, str):
        memory = parse_bytes(memory)
    config_alone = config is not None and params is None
    size_alone = config is None and params is not None and 1 <= params < 1e18
    if ranks < 1 or not (config_alone or size_alone):
        raise UsageError("A plan needs 1 or more ranks, and either a config or a positive number of parameters.")
    _check_sizes(ranks, sequence_length, batch_size, parallel or {}, node_size)
    node_size = min(ranks, node_size or usual_node_size(ranks))
    if config is None:
        mixed = precision not in (None, "fp32")
        total = int(params or 0)
        layout = ParallelConfig.model_validate(parallel) if parallel else None
        found = typical_model(total, sequence_length, mixed)
        report = lay_out(found, ranks, batch_size, mixed, memory, parallel=layout, node_size=node_size)
        if sequence_length or report.get("note") or parallel:
            report["note"] = f"The model is taken to have {Shape.of(total)}. {report.get('note', '')}".strip()
        return report

    loaded = load_config(config, overrides(precision, batch_size, parallel), ranks)
    work = partial(plan_here, loaded, task, ranks, memory, length=sequence_length, node_size=node_size)
    return run_in_subprocesses(lambda _: work(), nproc=1).result()


def overrides(precision: str | None, batch_size: int | None, parallel: Mapping[str, int] | None) -> list[str]:
    """Those arguments of `plan` that take the place of a config's values, as `--set` has them."""
    given = {"precision": precision, "batch_size": batch_size}
    given |= {f"parallel.{axis}": size for axis, size in (parallel or {}).items()}
    return [f"{key}={value}" for key, value in given.items() if value]


def _check_sizes(
    ranks: int, length: int | None, batch_size: int | None, parallel: Mapping[str, int], node_size: int | None
) -> None:
    unknown = parallel.keys() - ParallelConfig.model_fields.keys()
    if unknown:
        raise UsageError(f"parallel has the keys context and tensor, not {', '.join(sorted(unknown))}.")
    sizes = {"sequence_length": length, "batch_size": batch_size, "node_size": node_size, **parallel}
    for name, size in sizes.items():
        if size is not None and (not isinstance(size, int) or size < 1):
            raise UsageError(f"{name} should be a whole number from 1 up, not {size!r}.")
    if length and not 2 <= length <= _LONGEST:
        raise UsageError(f"A plan takes sequences of 2 to {_LONGEST:,} tokens, not {length:,}.")
    if node_size and ranks % min(ranks, node_size):
        raise UsageError(f"{ranks} ranks don't fill nodes of {node_size}. Give a node size that divides them.")


def with_backend(config: Config, task: Task | type[Task] | None, nproc: int | None = None) -> Config:
    """Resolve `"backend": "auto"`. Under a launcher, every rank calls this."""
    if config.backend.name != "auto":
        return config
    failures: dict[frozenset[str], str] = {}  # by the axes that were tried
    while True:
        choice = run_in_subprocesses(partial(_choose, config, task, failures), nproc).result()
        chosen = _with_choice(config, choice)
        if chosen.parallel == config.parallel:
            break
        failure = failure_of_trial(chosen, task, nproc)
        if not failure:
            break
        failures[frozenset(choice["parallel"])] = failure
    chosen._adopted = [*(chosen._adopted or ()), *_failure_notes(failures)]
    return chosen


def _choose(
    config: Config, task: Task | type[Task] | None, failures: dict[frozenset[str], str], note: Note
) -> dict[str, Any]:
    world = World(config.watchdog)
    budget = min(world.all_gather(capacity(world.device, world.local_size)))
    resolved = config.model_copy(update={"precision": resolve_precision(config.precision, world.device)})
    report = plan_here(resolved, task, world.size, budget, True, node_size=node_size_of(world), barred=failures)
    if report["recommended"]:
        return report["recommended"]
    refusals = [report[name].get("refused") for name in BACKENDS]
    if all(refusals):
        raise UsageError(refusals[0])
    problem = f"backend: by the plan, no backend fits in {human_bytes(budget)}. See `scaletrain plan`."
    raise OutOfMemory(" ".join([problem, *_failure_notes(failures), report.get("note", "")]).strip())


def _failure_notes(failures: dict[frozenset[str], str]) -> list[str]:
    return [f"no {' with '.join(sorted(axes))} parallelism, as a trial failed: {why}" for axes, why in failures.items()]


def _with_choice(config: Config, choice: dict[str, Any]) -> Config:
    """What the config sets stays."""
    changes = choice | {"backend": BackendConfig.model_validate(choice["backend"])}
    if config.micro_batch_size:
        changes.pop("micro_batch_size", None)
    for key in config.model_fields_set & {"activation_checkpointing", "parallel"}:
        changes.pop(key, None)
    if "parallel" in changes:
        changes["parallel"] = ParallelConfig.model_validate(changes["parallel"])
    return noted(config, changes, "the planner chose")


def node_size_of(world: World) -> int:
    """The most ranks that divide every node's."""
    return math.gcd(*Counter(member.host for member in world.members).values())


def noted(config: Config, changes: dict[str, Any], reason: str) -> Config:
    """A copy with `changes`, which the start-up summary lists."""
    notes = list(config._adopted or ())
    for key, value in changes.items():
        shown = getattr(value, "name", value)  # a backend's name stands for its section
        if isinstance(value, ParallelConfig):
            shown = value.model_dump(exclude_defaults=True)
        notes.append(f"{key} = {json.dumps(shown)}, as {reason}")
    copy = config.model_copy(update=changes)
    copy._adopted = notes
    return copy


def plan_here(
    config: Config,
    task: Task | type[Task] | None,
    ranks: int,
    budget: float | None,
    binding: bool = False,
    *,
    length: int | None = None,
    node_size: int | None = None,
    barred: Collection[frozenset[str]] = (),
) -> dict[str, Any]:
    """`plan`, in this process.

    If `binding`, the recommendation keeps the micro-batch size and the checkpointing that the config sets.
    """
    parallel = None
    if "parallel" in config.model_fields_set:
        parallel = config.parallel
        _mesh_of(ranks, parallel)  # before the long trace
    seed_all(config.seed)
    with config._origins.located():
        found = survey(build_task(config, task), config, DTYPES[config.precision.replace("auto", "bf16")], length)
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
        parallel=parallel,
        node_size=node_size,
        barred=barred,
        configured_axes=config.parallel.model_fields_set,
    )
    adds_axes = not (binding or parallel) and "parallel" in (report.get("recommended") or ())
    if adds_axes and "batch_size" in config._adopted_keys:  # another tool's follows from the data-parallel ranks
        report["recommended"]["batch_size"] = config.batch_size  # or else the axes would make it smaller
    if limited_by_tokens and report.get("recommended"):
        report["recommended"].pop("micro_batch_size", None)  # it would hold back the shorter examples
    return report


def lay_out(
    found: Survey,
    ranks: int,
    batch: int | None,
    mixed: bool,
    budget: float | None,
    micro: int | None = None,
    keep_micro: bool = False,
    gather_once: bool | None = None,
    own: BackendConfig | None = None,
    parallel: ParallelConfig | None = None,
    node_size: int | None = None,
    barred: Collection[frozenset[str]] = (),
    configured_axes: Collection[str] = (),
) -> dict[str, Any]:
    """The plan's report for a traced task.

    Args:
        batch: The global batch size. None stands for one example in each group of ranks.
        mixed: Whether it runs in mixed precision.
        budget: The bytes of one device. Without it, nothing is recommended.
        micro: The micro-batch size that the figures are for. Default: a group's whole share.
        keep_micro: Recommend no other size.
        gather_once: The config's choice, or None to leave it to the plan.
        own: The config's backend.
        parallel: The config's layout, or None to leave it to the plan. The figures are then for no axis.
        barred: Sets of axes that the plan must not turn on together.
        configured_axes: Those that the config names. Its file may have another size than `parallel`.
    """
    configured = own or BackendConfig()
    node_size = node_size or usual_node_size(ranks)
    search = Search(found, ranks, node_size, batch, mixed, micro, keep_micro, gather_once, configured, configured_axes)
    mesh = _mesh_of(ranks, parallel or ParallelConfig())

    report: dict[str, Any] = {}
    for name in BACKENDS:
        estimate = search.estimate(name, mesh)
        report[name] = _entry(estimate, search.micro_batch_size(estimate), budget)
        if parallel_section(mesh):
            report[name]["parallel"] = parallel_section(mesh)
        refusal = search.refusal(name, mesh)
        if refusal:
            report[name]["refused"] = refusal

    notes = list(_notes(found, configured))
    if budget is not None:
        if parallel:
            choice = search.fastest(mesh, USABLE * budget)
        else:
            choice = search.simplest(USABLE * budget, barred)
        report["recommended"] = choice.settings(configured_axes) if choice else None
        notes += search.remarks(choice, mesh, USABLE * budget, fixed=bool(parallel))
    if notes:
        report["note"] = " ".join(notes)
    return report


def _mesh_of(ranks: int, parallel: ParallelConfig) -> Mesh:
    try:
        return Mesh(rank=0, ranks=ranks).divided(parallel.context, parallel.tensor)
    except UsageError as error:
        if ranks > 1:
            raise
        raise UsageError(f"{error} A plan is for one rank unless --ranks gives their number.") from None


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


def _notes(found: Survey, configured: BackendConfig) -> Iterator[str]:
    if found.allocated:
        yield "The step needs real values, so the models were built."
    left_out = keys_left_out(configured)
    if left_out:
        yield f"The figures leave out the effect of {', '.join(left_out)}."
