"""Fine-tunes SmolLM2-135M on ragged chats: the causal-LM recipe beside HF Trainer and TRL's SFTTrainer.

All have the same chats and labels, chats per step, fused AdamW on fp32 weights, clipping, linear decay and precision.
None is compiled. Each runs in a process of its own, and one function judges all the final weights.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path

import fine_tuning_chats as chats
import fine_tuning_contestants as contestants
import torch
import transformers
from fine_tuning_contestants import MODES, OURS, PEERS, Job

import scaletrain as st
from common import hardware
from scaletrain.cli import main as command_line
from scaletrain.recipes.causal_lm import CausalLM
from scaletrain.reporting.console import table

SIZES = {
    "cpu": {"batch": 8, "warm_up": 1, "steps": 5, "micro_tokens": 512, "micro_chats": 2, "validation": 12},
    "cuda": {"batch": 32, "warm_up": 5, "steps": 30, "micro_tokens": 8192, "micro_chats": 32, "validation": 64},
}
SPEED_TARGETS = {"defaults": 1.5, "best": 1.1}
SAME_LOSS = 0.02  # contestants that take the chats in another order end a little apart
QUESTION = "What does os.getcwd do?"
EXTRA_STEPS = 8


@dataclass(frozen=True)
class Result:
    """One contestant's timed steps, and the judge's figure."""

    seconds: float
    tokens: int  # without padding
    places: int  # with it
    peak_bytes: int
    leaks: bool
    loss: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def parse_options() -> argparse.Namespace:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    modes = "; ".join(f"{mode}: {meaning}" for mode, meaning in MODES.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The peers' modes. {modes}.")
    parser.add_argument("--model", choices=list(chats.SHAPES), default=chats.SMOL)
    parser.add_argument("--contestants", default=",".join([OURS, *PEERS]), help="default: %(default)s")
    precision = "bf16" if device == "cuda" else "fp32"  # many CPUs only emulate bf16
    parser.add_argument("--precision", choices=["bf16", "fp32"], default=precision, help="default: %(default)s")
    parser.add_argument("--rate", type=float, default=3e-4, help="the first learning rate; default: %(default)s")
    meanings = {
        "batch": "chats in a step",
        "warm_up": "steps that are not timed",
        "steps": "timed steps",
        "micro_tokens": "tokens in a micro-batch of ours",
        "micro_chats": "chats in a micro-batch of a tuned peer's",
        "validation": "held-out chats",
    }
    for key, default in SIZES[device].items():
        flag = f"--{key.replace('_', '-')}"
        parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{meanings[key]}; default: {default}")
    options = parser.parse_args()
    options.device = device
    options.contestants = options.contestants.split(",")
    unknown = set(options.contestants) - {OURS, *PEERS}
    if unknown:
        parser.error(f"there is no contestant {min(unknown)!r}; see --help")
    if min(getattr(options, key) for key in meanings) < 1 or options.batch % options.micro_chats or options.batch % 8:
        parser.error("every size must be 1 or more, and --batch a multiple of 8 and of --micro-chats")
    return options


def prepare(options: argparse.Namespace, folder: Path) -> tuple[Job, list[chats.Example], bool]:
    """Writes what the contestants read. Returns the job, the validation set, and whether the model is pretrained."""
    model = options.model
    is_pretrained = model != "tiny" and chats.is_cached(model)
    if not is_pretrained:
        print(f"No pretrained {model} here: this is its shape with RANDOM WEIGHTS, and a home-made tokenizer.")
        model = str(folder / "model")
        chats.write_random_model(options.model, Path(model))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    training, validation = chats.make_chats(tokenizer, options.steps * options.batch, options.validation)
    examples = [chats.encode(chat, tokenizer) for chat in training]
    print(describe_chats(examples))

    sizes = {key: getattr(options, key) for key in SIZES[options.device] if key != "validation"}
    job = Job(str(folder), model, options.device, options.precision, options.rate, **sizes)
    print(f"{job.warm_up} + {job.steps} steps of {job.batch} chats in {job.precision}.", end=" ")
    print(f"A micro-batch has {job.micro_tokens:,} tokens for us, and {job.micro_chats} chats for a tuned peer.")
    (folder / "job.json").write_text(json.dumps(asdict(job)))
    (folder / "examples.json").write_text(json.dumps(examples))
    write_chats(folder / "chats.jsonl", training)
    return job, [chats.encode(chat, tokenizer) for chat in validation], is_pretrained


def write_chats(file: Path, rows: list[chats.Chat]) -> None:
    file.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in rows))


def describe_chats(examples: list[chats.Example]) -> str:
    lengths = [len(example["input_ids"]) for example in examples]
    labelled = sum(label != -100 for example in examples for label in example["labels"])
    return (
        f"{len(examples)} chats made of Python's docstrings, with lengths that aim at a log-normal spread (median "
        f"{chats.MEDIAN}, sigma {chats.SIGMA}). They have {min(lengths)} to {max(lengths)} tokens, median "
        f"{statistics.median(lengths):.0f}, mean {statistics.mean(lengths):.0f}. "
        f"{labelled / sum(lengths):.0%} of the tokens have labels."
    )


def lacking_library(name: str) -> str | None:
    if name.startswith("trl"):
        for library in ("trl", "datasets"):
            if importlib.util.find_spec(library) is None:
                return library
    return None


def compete(name: str, job: Job, validation: list[chats.Example]) -> Result | None:
    """None if it failed."""
    started = time.monotonic()
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # HF Trainer would take them all
    command = [sys.executable, contestants.__file__, name, job.folder]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": first_gpu}, capture_output=True, text=True)
    if done.returncode:
        print(f"{name} FAILED with status {done.returncode}:\n{done.stderr[-2000:]}")
        return None
    figures = json.loads(Path(job.folder, f"{name}.json").read_text())
    result = Result(**figures, loss=chats.validation_loss(job.weights(name), validation, job.device))
    print(f"{name}: {result.speed:,.0f} tokens/s. Its turn took {time.monotonic() - started:.0f} s.", flush=True)
    return result


def describe_results(results: dict[str, Result], device: str) -> str:
    memory = "peak MiB allocated" if device == "cuda" else "peak RSS, MiB"
    rows = [["", "real tokens/s", "padding", memory, "validation loss", ""]]
    for name, result in results.items():
        padding = 1 - result.tokens / result.places
        row = [name, f"{result.speed:,.0f}", f"{padding:.0%}", f"{result.peak_bytes / 2**20:,.0f}"]
        remark = ""
        if name.endswith(("grouped", "packing")):
            remark = "other chats share a step"
        if result.leaks:
            remark = "LEAKS between chats"
        rows.append([*row, f"{result.loss:.4f}", remark])
    return table(rows)


def describe_targets(results: dict[str, Result]) -> str:
    """A library's best is its fastest mode that doesn't leak."""
    ours = results[OURS]
    rows = [["ours over", "speed", "memory", "validation loss"]]
    for library in ("hf", "trl"):
        sound = [name for name in results if name.startswith(library) and not results[name].leaks]
        rivals = {"defaults": f"{library}-defaults"}
        if set(sound) - {rivals["defaults"]}:
            rivals["best"] = max(sound, key=lambda name: results[name].speed)
        for kind, name in rivals.items():
            if name not in results:
                continue
            speed = ours.speed / results[name].speed
            memory = ours.peak_bytes / results[name].peak_bytes
            loss = ours.loss / results[name].loss
            row = [f"{kind}: {name}", verdict(speed, speed >= SPEED_TARGETS[kind], f"{SPEED_TARGETS[kind]} or more")]
            row.append(verdict(memory, memory <= 1, "1 or less"))
            row.append(verdict(loss, abs(loss - 1) <= SAME_LOSS, f"within {SAME_LOSS:.0%}"))
            rows.append(row)
    return table(rows)


def verdict(ratio: float, is_met: bool, target: str) -> str:
    return f"{ratio:.3f} ({'meets' if is_met else 'MISSES'} {target})"


def versions() -> str:
    libraries = [name for name in ("transformers", "trl") if importlib.util.find_spec(name)]
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries)


def main() -> bool:
    """Fails if a contestant or the export does. A missed target is only reported, since it depends on the machine."""
    options = parse_options()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{hardware(torch.device(options.device), 1)}, {versions()}, {torch.get_num_threads()} thread(s)")
    results: dict[str, Result] = {}
    not_run: dict[str, str] = {}
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        job, validation, is_pretrained = prepare(options, Path(folder))
        print(f"The validation loss starts at {chats.validation_loss(job.model, validation, job.device):.4f}.")
        try:
            for name in options.contestants:
                if lacking_library(name):
                    not_run[name] = f"{lacking_library(name)} is not installed"
                    continue
                result = compete(name, job, validation)
                if result:
                    results[name] = result
                else:
                    not_run[name] = "it failed"
                    failed = True
                if name != OURS:
                    shutil.rmtree(Path(folder, name), ignore_errors=True)
            if OURS in results:
                failed |= not export_answers(job, is_pretrained)
        except KeyboardInterrupt:  # out of time; what there is is still worth having
            not_run = {name: "interrupted" for name in options.contestants if name not in results} | not_run
            failed = True
    print(f"\n{describe_results(results, job.device)}\n")
    if OURS in results:
        print(describe_targets(results))
    for name, reason in not_run.items():
        print(f"NOT RUN: {name}: {reason}.")
    return failed


def teach_ends_of_turns(job: Job) -> Path:
    """The base model's <|im_end|> is untrained, and a contest is too short to change that. Returns a new export."""
    print(f"Our export trains for {EXTRA_STEPS} more steps on short chats, with ten times the rate for its embedding.")
    logging.getLogger("scaletrain").setLevel(logging.ERROR)
    folder = Path(job.folder, "answering")
    folder.mkdir()
    candidates, _ = chats.make_chats(transformers.AutoTokenizer.from_pretrained(job.model), 16 * EXTRA_STEPS, 0)
    write_chats(folder / "chats.jsonl", sorted(candidates, key=lambda chat: len(str(chat)))[: 4 * EXTRA_STEPS])
    optimizer = {"lr": job.rate, "clip_norm": 1, "schedule": "linear"}
    optimizer["groups"] = [{"match": "*embed_tokens*", "lr_scale": 10}]
    config = {"output_dir": folder / "run", "precision": job.precision, "loader": {"workers": 0}}
    config |= {"steps": EXTRA_STEPS, "batch_size": 4, "optimizer": optimizer}
    task = CausalLM(str(job.weights(OURS)), str(folder / "chats.jsonl"), chats.LONGEST, cache_dir=str(folder / "cache"))
    st.train(config, task)
    with redirect_stdout(None):
        assert command_line(["export", str(folder / "run"), str(folder / "export")]) == 0
    return folder / "export/lm"


def export_answers(job: Job, is_pretrained: bool) -> bool:
    text, has_stopped = chats.answer(teach_ends_of_turns(job), QUESTION, job.device)
    ending = "It stopped at the end of its turn." if has_stopped else "It DID NOT END its turn."
    if not is_pretrained:
        ending += " With random weights, that says nothing."
    print(f"Our export, asked {QUESTION!r} through from_pretrained: {text[:120]!r}. {ending}")
    return has_stopped or not is_pretrained


if __name__ == "__main__":
    sys.exit(main())
