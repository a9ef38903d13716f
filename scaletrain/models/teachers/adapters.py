"""Completes the export plan of a teacher that has adapters, such as LoRA's."""

from collections.abc import Iterator, Mapping

from scaletrain.checkpoint.weights.export_plan import PLAN_FILE, ExportPlan
from scaletrain.models.teachers.pairing import Pairing

_SAVED_BY_PEFT = {"original_module", "modules_to_save"}


def with_moving_tensors(files: Mapping[str, bytes], pairing: Pairing) -> dict[str, bytes]:
    """An adapter's file needs what has moved in the base model too. No optimizer tells an export which that is."""
    if PLAN_FILE not in files:
        return dict(files)
    plan = ExportPlan.model_validate_json(files[PLAN_FILE])
    covered = {name for adapter in plan.adapters for name in (*adapter.tensors.values(), *adapter.inputs)}
    for full_name in _moving_tensors(pairing):
        name = full_name.partition("/")[2]
        if name not in covered and _SAVED_BY_PEFT.isdisjoint(name.split(".")):
            for adapter in plan.adapters:
                adapter.tensors[adapter.prefix + name] = name
    return {**files, PLAN_FILE: plan.model_dump_json().encode()}


def _moving_tensors(pairing: Pairing) -> Iterator[str]:
    yield from pairing.moving
    for name, ((layer, _), _) in pairing.buffers.items():
        if getattr(layer, "track_running_stats", False):
            yield name
