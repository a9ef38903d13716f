"""A run's whole state as pieces and JSON, out to a checkpoint and back in."""

import logging
from dataclasses import asdict, replace
from datetime import datetime, timezone
from typing import Any

import torch
from torch import nn

from scaletrain.checkpoint.manifest import (
    Layout,
    Manifest,
    Progress,
    StoredData,
    StoredGroup,
    StoredModel,
    StoredOptimizer,
)
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.tensorfile import DTYPES
from scaletrain.checkpoint.values import decode_value, encode_value
from scaletrain.checkpoint.writer import Counters
from scaletrain.config.loading import to_json
from scaletrain.data.building import feeds_state, load_feeds_state
from scaletrain.data.order import Position
from scaletrain.data.streams.reader import Place
from scaletrain.errors import UsageError, abridge
from scaletrain.models.buffers import persistent_buffers
from scaletrain.optim.updater import Updater
from scaletrain.pieces import VALUE, Piece, tensor_key
from scaletrain.trainer.run import Run
from scaletrain.version import libraries

log = logging.getLogger("scaletrain")


def capture(run: Run, milestone: bool) -> tuple[list[Piece], Counters, Progress]:
    """Every rank must call this."""
    run.audit.run()
    pieces, models = _values(run)
    pieces += run.ema.pieces() if run.ema else []
    fixed = run.fixed.changed_pieces()
    pieces += fixed + run.dormant.pieces
    counters: Counters = dict(run.dormant.counters)
    for updater in run.updaters.values():
        pieces += _slots(updater, counters)
    loose: dict[str, torch.Tensor] = {}
    extra = {name: module.get_extra_state() for name, module in _with_extra_state(run).items()}
    for name, files in run.models.files.items():
        models[name].files = {file: encode_value(content, file, loose)["tensor"] for file, content in files.items()}
    position = run.position
    loop: dict[str, Any] = {"monitors": run.monitors.state(), "journal": run.metrics_log.state()}
    loop["flags"] = run.flags.state_dict()
    loop["fixed_tensors"] = [piece.name for piece in fixed]
    loop["dormant"] = run.dormant.optimizers
    edits = {name: own.edits.state_dict(with_rate=not own.is_scheduled) for name, own in run.updaters.items()}
    loop["edits"] = encode_value(edits, "the optimizer's groups", loose)  # now, so that their devices are noted
    loop["added_buffers"] = run.buffers.added()
    loop["feeds"] = feeds_state(run.feeds)
    places = None if run.place is None else [list(vars(run.place).values())]
    if run.feed.per_rank:
        places = [place for (place,) in run.world.gather_on_main(places or [])]
    places = encode_value(places, "The stream's state_dict()", loose)
    task_state = encode_value(run.task.state_dict(), "state_dict()", loose)
    module_state = encode_value(extra, "get_extra_state()", loose)
    optimizers = {name: _describe(updater, loose) for name, updater in run.updaters.items()}
    loop["on_device"] = [key for key, tensor in loose.items() if tensor.device != torch.device("cpu")]
    progress = Progress(
        run_id=run.id,
        step=run.step,
        first_seed=run.first_seed,
        milestone=milestone,
        saved_at=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
        layout=Layout(
            backend=run.config.backend.name,
            ranks=run.world.size,
            precision=run.precision,
            micro_batch_size=run.micro_batch_size,
        ),
        libraries=libraries(),
        config=to_json(run.config),
        data=StoredData(size=run.feed.size, places=places, **asdict(position)),
        models=models,
        optimizers=optimizers,
        task_state=task_state,
        module_state=module_state,
        loop_state=encode_value(loop, "the loop's state", loose),
    )
    if run.world.is_main:
        pieces += [Piece(key, VALUE, 0, tensor, tuple(tensor.shape)) for key, tensor in loose.items()]
    return pieces, counters, progress


def check_fit(run: Run, checkpoint: Checkpoint, training: bool = True) -> None:
    """Refuse a checkpoint of another model or, for `training`, dataset or optimizer, and say how they differ."""
    manifest = checkpoint.manifest
    run.buffers.make_room(_loop_state(checkpoint).get("added_buffers", ()))
    stored = {key: tuple(manifest.tensors[key].shape) for m in manifest.models.values() for key in m.tensors.values()}
    present = {piece.name: piece.shape for piece in _values(run)[0]}
    unset = _unset_buffers(run)
    faults = []
    if changed := [f"{k} {stored[k]} -> {v}" for k, v in present.items() if stored.get(k, v) != v and k not in unset]:
        faults.append(f"shapes changed: {abridge(changed)}")
    if added := [key for key in present if key not in stored]:
        faults.append(f"new in the model: {abridge(added)}")
    if removed := [key for key in stored if key not in present and key not in unset]:
        faults.append(f"gone from the model: {abridge(removed)}")
    if faults and not training:
        raise UsageError(f"{checkpoint.path} doesn't fit the task's models: {'; '.join(faults)}.")
    if training and (faults := faults + _data_faults(run, manifest) + _optimizer_faults(run, checkpoint)):
        raise UsageError(
            f"Can't resume from {checkpoint.path}: {'; '.join(faults)}. Undo the change, or start a new run in "
            "another output_dir, with `weights` pointing at this one to keep what it learned."
        )


def read_tensors(run: Run, checkpoint: Checkpoint, training: bool = True) -> Any:
    """Fill this rank's pieces, and return the decoded Python state. Nothing here talks to other ranks."""
    manifest = checkpoint.manifest
    for key, (module, attribute) in _unset_buffers(run).items():
        if stored := manifest.tensors.get(key):
            module._buffers[attribute] = torch.empty(stored.shape, dtype=DTYPES[stored.dtype], device=run.world.device)
    pieces, slots = _values(run)[0], manifest.slots()
    pieces += [piece for piece in (run.ema.pieces() if run.ema else ()) if piece.key in manifest.tensors]
    for updater in run.updaters.values() if training else ():
        for value in updater.engine.stateful():
            counters, device = updater.spec.traits.counters, value.view.device
            own = {
                s: counters[s].make(n, device)
                for s, n in manifest.counters.get(value.name, {}).items()
                if s in counters
            }
            for slot in slots.get(value.name, []):
                stored = manifest.tensors[tensor_key(value.name, slot)]
                if tuple(stored.shape) == value.shape:
                    own[slot] = torch.zeros_like(value.view, dtype=DTYPES[stored.dtype])
                else:
                    own[slot] = torch.zeros(stored.shape, dtype=DTYPES[stored.dtype], device=device)
                pieces.append(_slot_piece(value, slot, own[slot]))
            if own:
                updater.engine.state[value.view] = own
    loop = _loop_state(checkpoint)
    pieces += run.fixed.to_restore(manifest, loop.get("fixed_tensors", ()))
    if training:
        trained = {name for engine in run.backend.engines.values() for name in engine.trainable}
        pieces += run.dormant.make_room(manifest, _optimizer_classes(checkpoint), trained)
    checkpoint.fill(pieces)
    settings = {name: [group.settings for group in stored.groups] for name, stored in manifest.optimizers.items()}
    on_device = set(loop.get("on_device", ()))

    def read(key: str) -> torch.Tensor:
        tensor = checkpoint.read(key)
        return tensor.to(run.world.device) if key in on_device else tensor

    return {
        "task": decode_value(manifest.task_state, read),
        "modules": decode_value(manifest.module_state, read),
        "loop": loop,
        "edits": decode_value(loop.get("edits"), read) or {},
        "places": decode_value(manifest.data.places, checkpoint.read),
        "groups": {name: decode_value(groups, read) for name, groups in settings.items()},
    }


def adopt(run: Run, manifest: Manifest, state: Any) -> None:
    """Finish a resume, once every rank has read its tensors."""
    for name, updater in run.updaters.items():
        updater.engine.refresh()
        updater.load_edits(state["edits"].get(name, {}))
        if stored := manifest.optimizers.get(name):
            updater.skips_in_a_row = stored.skips_in_a_row
            if updater.scaling and updater.scaling.dynamic and stored.loss_scale:
                updater.overflows = stored.overflows
                updater.loss_scale, updater.updates_at_this_scale = stored.loss_scale, stored.updates_at_this_scale
            for group, settings in zip(updater.engine.optimizer.param_groups, state["groups"][name], strict=False):
                group.update({key: settings[key] for key in updater.spec.traits.running_keys & settings.keys()})
    run.fixed.note_changed(state["loop"].get("fixed_tensors", ()))
    run.flags.load_state_dict(state["loop"].get("flags", {}))
    for name, module in _with_extra_state(run).items():
        if name in state["modules"]:
            module.set_extra_state(state["modules"][name])
    run.task.load_state_dict(state["task"])
    if run.ema and (new := {piece.name for piece in run.ema.pieces() if piece.key not in manifest.tensors}):
        log.warning("The checkpoint has no EMA of %s, so that starts from its weights.", abridge(sorted(new), 2))
        run.ema.restart(new)
    run.monitors.load(state["loop"].get("monitors", {}))
    run.metrics_log.load(state["loop"].get("journal", {}))
    load_feeds_state(run.feeds, state["loop"].get("feeds", {}))
    place = run.place
    if places := state["places"]:
        fits = len(places) == (run.world.size if run.feed.per_rank else 1)  # or else an epoch is about to begin
        place = Place(*places[run.world.rank % len(places)]) if fits else place
    run.move_to(manifest.step, Position(manifest.data.epoch, manifest.data.offset, manifest.data.seed), place)


def _values(run: Run) -> tuple[list[Piece], dict[str, StoredModel]]:
    """The pieces of every trained model's parameters and buffers, with tied ones once, and the names they go by."""
    held = {name: piece for engine in run.backend.engines.values() for name, piece in engine.values.items()}
    pieces, models = [], {}
    for model, module in run.models.trained.items():
        keys: dict[int, str] = {}
        names = {}
        buffers = [(name, owner._buffers[attribute]) for name, (owner, attribute) in persistent_buffers(module)]
        for name, tensor in [*module.named_parameters(remove_duplicate=False), *buffers]:
            if tensor is None:
                continue
            if id(tensor) not in keys:
                key = keys[id(tensor)] = f"{model}/{name}"
                pieces.append(held.get(key) or Piece.whole(key, tensor, run.world.rank, run.world.size))
            names[name] = keys[id(tensor)]
        models[model] = StoredModel(tensors=names, transformers=run.models.pretrained_files[model])
    return pieces, models


def _slots(updater: Updater, counters: Counters) -> list[Piece]:
    pieces = []
    for value in updater.engine.stateful():
        for slot, content in updater.engine.state.get(value.view, {}).items():
            if slot in updater.spec.traits.counters or isinstance(content, int | float):
                if not value.start and not value.replica:
                    counters.setdefault(value.name, {})[slot] = content.item() if torch.is_tensor(content) else content
            elif content is not None:
                pieces.append(_slot_piece(value, slot, content))
    return pieces


def _slot_piece(value: Piece, slot: str, tensor: torch.Tensor) -> Piece:
    # State of another shape, such as Adafactor's, occurs only where parameters are whole.
    shape = value.shape if tensor.shape == value.view.shape else tuple(tensor.shape)
    return replace(value, slot=slot, view=tensor.to_dense(), shape=shape)


def _describe(updater: Updater, loose: dict[str, torch.Tensor]) -> StoredOptimizer:
    traits, groups = updater.spec.traits, []
    live_groups = updater.engine.optimizer.param_groups
    for (names, _), first, live in zip(updater.spec.plan.groups, traits.settings, live_groups, strict=True):
        settings = first | {key: live[key] for key in {"lr", *traits.running_keys} if key in live}
        settings |= {"initial_lr": first["lr"]} | ({"fused": None} if "fused" in first else {})
        plain = {key: value for key, value in settings.items() if not callable(value)}
        groups.append(StoredGroup(parameters=names, settings=encode_value(plain, f"{traits.title}'s settings", loose)))
    return StoredOptimizer(
        type=traits.title,
        groups=groups,
        loss_scale=updater.loss_scale,
        updates_at_this_scale=updater.updates_at_this_scale,
        skips_in_a_row=updater.skips_in_a_row,
        overflows=updater.overflows,
    )


def _data_faults(run: Run, manifest: Manifest) -> list[str]:
    stored, feed = manifest.data, run.feed
    if stored.size != feed.size:
        return [
            f"the training dataset's size changed: {stored.size or 'a stream'} -> {feed.size or 'a stream'} examples"
        ]
    streams = run.world.size if feed.per_rank else 1
    if isinstance(stored.places, list) and len(stored.places) != streams and stored.offset:
        return [
            f"it stands in the middle of {len(stored.places)} stream(s), and now there are {streams}. Where each rank "
            "has a stream of its own, the number of ranks can change only at the end of an epoch"
        ]
    return []


def _loop_state(checkpoint: Checkpoint) -> dict[str, Any]:
    return decode_value(checkpoint.manifest.loop_state, checkpoint.read) or {}


def _optimizer_classes(checkpoint: Checkpoint) -> dict[str, str]:
    """By parameter, the class that its stored state belongs to."""
    optimizers = checkpoint.manifest.optimizers.values()
    classes = {key: stored.type for stored in optimizers for group in stored.groups for key in group.parameters}
    return _loop_state(checkpoint).get("dormant", {}) | classes


def _optimizer_faults(run: Run, checkpoint: Checkpoint) -> list[str]:
    manifest, kinds = checkpoint.manifest, _optimizer_classes(checkpoint)
    slots, faults = manifest.slots(), {}
    for name, updater in run.updaters.items():
        traits = updater.spec.traits
        for (keys, _), needed in zip(updater.spec.plan.groups, traits.slots, strict=True):
            for key in keys:
                have = {*slots.get(key, []), *manifest.counters.get(key, {})}
                if kinds.get(key, traits.title) != traits.title:
                    faults[name] = f"the optimizer of {name} changed: {kinds[key]} -> {traits.title}"
                elif traits.elementwise and have and needed - have:
                    faults[name] = f"the optimizer of {name} now needs {abridge(sorted(needed - have))}"
    return list(faults.values())


def _unset_buffers(run: Run) -> dict[str, tuple[nn.Module, str]]:
    """Buffers that get their shape only once the model has run."""
    return {
        f"{model}/{name}": (owner, attribute)
        for model, module in run.models.trained.items()
        for name, (owner, attribute) in persistent_buffers(module)
        if (buffer := owner._buffers[attribute]) is None or not buffer.numel()
    }


def _with_extra_state(run: Run) -> dict[str, nn.Module]:
    return {
        f"{model}/{path}": submodule
        for model, module in run.models.trained.items()
        for path, submodule in module.named_modules()
        if type(submodule).get_extra_state is not nn.Module.get_extra_state
    }
