"""Tells which trainer wrote a checkpoint, and where that one keeps its weights, its optimizers and its step."""

import json
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from scaletrain.checkpoint.imported import zero
from scaletrain.checkpoint.imported.distributed import METADATA, read_tree
from scaletrain.checkpoint.imported.source import ACCELERATE, HF_TRAINER, Source, Stored, unwrapped, whole_number
from scaletrain.checkpoint.imported.trees import fill_from_tree, find_step, optimizers_in, weights_in, with_stored
from scaletrain.checkpoint.imported.unpickling import load_torch
from scaletrain.checkpoint.manifest import MANIFEST
from scaletrain.checkpoint.weights.foreign import open_foreign, usual_file
from scaletrain.errors import UsageError, abridge, explained

_TRAINER_STATE = "trainer_state.json"
_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth", ".tar", ".bin")
# Files that are only a part of a checkpoint, and so stand for their folder.
_MEMBERS = re.compile(
    r"optimizer\.(pt|bin)|trainer_state\.json|\.metadata|latest|.*mp_rank_.*|.*\.(distcp|safetensors)"
)
# Those of LambdaLR, which transformers' schedules are, and of OneCycleLR. Others are often stepped once an epoch.
_KEYS_OF_PER_STEP_SCHEDULERS = {"lr_lambdas", "total_steps"}
_LEFT_BEHIND = {
    "scheduler*": "the scheduler",
    "scaler.pt": "the loss scale",
    "rng_state*": "random generators",
    "random_states_*": "random generators",
    "custom_checkpoint_*": "registered objects",
}


def find_source(path: Path) -> Path | None:
    """The other trainer's checkpoint that `path` stands for, if any. A folder of numbered ones means the last."""
    if path.is_file():
        if _MEMBERS.fullmatch(path.name) and _reader(path.parent):
            return path.parent
        if path.suffix.lower() in _TORCH_SUFFIXES or zipfile.is_zipfile(path):  # as torch's files are
            return path
        return None
    if not path.is_dir() or _is_ours(path):
        return None
    numbered = {}
    for child in (*path.glob("checkpoint*"), *path.glob("checkpoints/checkpoint_*")):
        match = re.fullmatch(r"checkpoint[-_](\d+)", child.name)
        if match and _reader(child):
            numbered[int(match[1])] = child
    if numbered:
        return numbered[max(numbered)]
    if _reader(path):
        return path
    files = _lightning_files(path)
    if len(files) == 1:
        return files[0]
    return None


def refuse_near_miss(path: Path) -> None:
    """For a `path` that stands for no other trainer's checkpoint, though the user may think so."""
    if _is_ours(path):
        return
    if path.suffix == ".safetensors" or usual_file(path):
        raise UsageError(
            f"{path} holds weights alone. Name a checkpoint's folder, or start a new run from them with `weights`."
        )
    files = [str(file.relative_to(path)) for file in _lightning_files(path)]
    if files:
        raise UsageError(f"{path} holds several checkpoints: {abridge(files)}. Name one in resume_from.")
    files = sorted(file.name for file in path.glob("*") if file.suffix.lower() in _TORCH_SUFFIXES)
    if files:
        raise UsageError(f"{path} is a folder with {abridge(files)}. Name the checkpoint's own file in resume_from.")


def _is_ours(path: Path) -> bool:
    """A run may share its folder with the checkpoints of the trainer that it came from."""
    if path.name == "checkpoints":
        path = path.parent
    return (path / MANIFEST).exists() or any(path.glob(f"checkpoints/step-*/{MANIFEST}"))


def _lightning_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.ckpt"), *folder.glob("checkpoints/*.ckpt")])


def open_source(path: Path) -> Source:
    """`path` is a result of `find_source`. No tensor is read yet, and every file that is needed is checked."""
    with explained(f"read {path}", UsageError):
        try:
            return (_reader(path) or _from_file)(path)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise UsageError(
                f"{path} is not laid out as its trainer's checkpoints are ({type(error).__name__}: {error})."
            ) from error


def _reader(folder: Path) -> Callable[[Path], Source] | None:
    def has(*patterns: str) -> bool:
        return any(any(folder.glob(pattern)) for pattern in patterns)

    if not folder.is_dir():
        return None
    if has(_TRAINER_STATE) or (has("training_args.bin") and has("optimizer.pt")):
        return _from_hf_trainer
    if has("random_states_*.pkl", "optimizer.bin", f"optimizer_0/{METADATA}"):
        return _from_accelerate
    if has(METADATA, "*.distcp"):
        return _from_distributed
    if zero.is_tag(folder) or has("*/*mp_rank_*_states.pt"):
        return _from_deepspeed
    return None


def _from_hf_trainer(folder: Path) -> Source:
    source = Source(HF_TRAINER, folder, left_behind=_left_in(folder), step_origin=_TRAINER_STATE)
    try:
        progress = json.loads((folder / _TRAINER_STATE).read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{folder / _TRAINER_STATE} is not readable ({error}). Was it copied whole?") from None
    source.step = whole_number(progress["global_step"])
    source.epochs = float(progress.get("epoch") or 0)
    if any(zero.is_tag(child) for child in folder.iterdir()):
        zero.add_tag(source, _tag(folder))
        return source
    _add_weights(source, _first(folder, "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0") or usual_file(folder))
    _add_optimizer(source, _first(folder, "optimizer.pt", "optimizer.bin", "optimizer_0"))
    return source


def _from_accelerate(folder: Path) -> Source:
    source = Source(ACCELERATE, folder, left_behind=_left_in(folder))
    models = _numbered(
        folder,
        "model{}.safetensors",
        "pytorch_model{}.bin",
        "pytorch_model_fsdp{}.bin",
        "pytorch_model_fsdp_{number}",
        "pytorch_model{}",
    )
    roots = [""]
    if len(models) > 1:
        roots = ["model.", *(f"model_{number}." for number in range(1, len(models)))]
    steps = set()
    if not models:  # a hook may have called save_pretrained instead
        _add_weights(source, usual_file(folder))
    for root, model in zip(roots, models, strict=False):
        if zero.is_tag(model):
            steps.add(zero.add_tag(source, model, root)["global_steps"])
        else:
            _add_weights(source, model, root)
    for number, file in enumerate(_numbered(folder, "optimizer{}.bin", "optimizer_{number}")):
        _add_optimizer(source, file)
        if models and "fsdp" in models[0].name:  # where each optimizer is saved with the model of its number
            source.optimizers[-1] = replace(source.optimizers[-1], root=roots[number])
    if len(steps) == 1:
        source.step = steps.pop()
        source.step_origin = "DeepSpeed's global_steps"
    elif not any(optimizer.step for optimizer in source.optimizers):
        _step_from_scheduler(source)
    return source


def _step_from_scheduler(source: Source) -> None:
    """Accelerate saves no step, and SGD counts none. A prepared scheduler steps once for each process."""
    file = source.path / "scheduler.bin"
    processes = len(list(source.path.glob("random_states_*.pkl")))
    if not file.is_file() or not processes:
        return
    scheduler = load_torch(file)
    stepped = whole_number(scheduler.get("last_epoch"))
    if not stepped or stepped % processes:
        return
    if scheduler.keys() & _KEYS_OF_PER_STEP_SCHEDULERS:
        source.step = stepped // processes
        source.step_origin = f"{file.name}, taken to be stepped with the optimizer by {processes} process(es)"
    else:
        source.step_doubt = f"its only count is the {stepped // processes} of {file.name}, which may be epochs"


def _from_deepspeed(folder: Path) -> Source:
    source = Source("DeepSpeed", folder)
    engine = zero.add_tag(source, _tag(folder))
    source.step = whole_number(engine["global_steps"])
    source.step_origin = "global_steps"
    if _is_lightning(engine):
        _add_lightning_state(source, engine)
    return source


def _from_distributed(folder: Path) -> Source:
    source = Source("torch.distributed.checkpoint", folder)
    fill_from_tree(source, read_tree(folder))
    if (folder / "meta.pt").is_file():  # Lightning and Fabric keep there whatever is no model or optimizer
        beside = load_torch(folder / "meta.pt")
        if _is_lightning(beside):
            _add_lightning_state(source, beside)
        elif source.step is None:
            find_step(source, with_stored(beside))
    return source


def _from_file(file: Path) -> Source:
    content = load_torch(file)
    if not isinstance(content, Mapping | list | tuple):
        raise UsageError(f"{file} holds no checkpoint, but a {type(content).__name__}.")
    source = Source("torch.save", file, file=file, ordered=True)
    if not isinstance(content, Mapping) or not _is_lightning(content):
        fill_from_tree(source, with_stored(content))
        return source
    # With a WeightAveraging callback, "state_dict" is the average.
    source.weights = weights_in(with_stored(content.get("current_model_state") or content["state_dict"]))
    source.optimizers = optimizers_in({"optimizer_states": with_stored(content.get("optimizer_states"))}, file.name)
    _add_lightning_state(source, content)
    return source


def _is_lightning(content: Mapping[str, Any]) -> bool:
    return "pytorch-lightning_version" in content


def _add_lightning_state(source: Source, content: Mapping[str, Any]) -> None:
    source.kind = "Lightning"
    entries = {
        "lr_schedulers": "the scheduler",
        "MixedPrecision": "the loss scale",
        "callbacks": "the callbacks' state",
        "current_model_state": "the averaged weights",
    }
    source.left_behind += [title for key, title in entries.items() if content.get(key)]
    source.step = whole_number(content["global_step"])
    source.step_origin = "global_step"
    loop = content.get("loops", {}).get("fit_loop", {})
    by_hand = loop.get("epoch_loop.manual_optimization.optim_step_progress", {}).get("total", {}).get("completed")
    if not by_hand and len(source.optimizers) <= 1:
        return
    # global_step counts the steps of every optimizer, and ours counts batches.
    batches = loop.get("epoch_loop.batch_progress", {}).get("total", {}).get("processed")
    if batches and batches <= content["global_step"]:
        source.step = batches
        source.step_origin = "its count of batches, since global_step counts each optimizer's steps"
    elif len(source.optimizers) > 1:  # the module accumulates gradients itself
        source.step = None


def _tag(folder: Path) -> Path:
    """The DeepSpeed checkpoint that is `folder`, or the latest one in it."""
    if zero.is_tag(folder):
        return folder
    tags = {child.name: child for child in sorted(folder.iterdir()) if zero.is_tag(child)}
    latest = folder / "latest"
    if latest.is_file():
        name = latest.read_text().strip()
        if name not in tags:
            raise UsageError(f"{latest} names {name!r}, which is not there. Name one of these: {', '.join(tags)}.")
        return tags[name]
    if len(tags) > 1:
        raise UsageError(f"{folder} has no file `latest`. Name one of its checkpoints: {', '.join(tags)}.")
    return tags.popitem()[1]


def _first(folder: Path, *names: str) -> Path | None:
    return next((folder / name for name in names if (folder / name).exists()), None)


def _numbered(folder: Path, *patterns: str) -> list[Path]:
    """Accelerate's files for its first, second and later objects: model.safetensors, model_1.safetensors and so on."""
    files: list[Path] = []
    while True:
        suffix = f"_{len(files)}" if files else ""
        file = _first(folder, *(pattern.format(suffix, number=len(files)) for pattern in patterns))
        if file is None:
            return files
        files.append(file)


def _add_weights(source: Source, path: Path | None, root: str = "") -> None:
    if path is None:
        raise UsageError(f"{source.path} lacks its weights, such as model.safetensors. Copy the whole checkpoint.")
    source.file = path
    if path.is_dir():
        source.weights |= weights_in(read_tree(path)["model"], root)
    elif path.suffix == ".bin":
        source.weights |= weights_in(with_stored(load_torch(path)), root)
        source.ordered = not root and source.kind != HF_TRAINER  # which may rename and reorder as it saves
    else:
        source.weights |= {root + unwrapped(name): Stored.of(read) for name, read in open_foreign(path).items()}


def _add_optimizer(source: Source, path: Path | None) -> None:
    if path is None:
        return
    if path.is_dir():
        found = optimizers_in(read_tree(path), path.name)
    else:
        found = optimizers_in(with_stored(load_torch(path)), path.name)
    if not found:
        raise UsageError(f"{path} holds no optimizer's state_dict.")
    source.optimizers += found


def _left_in(folder: Path) -> list[str]:
    return [title for pattern, title in _LEFT_BEHIND.items() if any(folder.glob(pattern))]
