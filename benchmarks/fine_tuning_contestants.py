"""The contestants of fine_tuning.py. It runs this file once for each, and a process imports only its own libraries."""

import json
import re
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from fine_tuning_chats import LONGEST, PAD

OURS = "scaletrain"
MODES = {
    "defaults": "padded micro-batches of 8, and in TRL gradient checkpointing",
    "grouped": "group_by_length, which changes the chats that share a step",
    "rebalanced": "batch_rebalance: each step's chats are sorted and cut into micro-batches of like cost",
    "padding-free": "each micro-batch is one row",
    "packing": "TRL's rows of 1,024 tokens, so a step has only about as many chats",
}
PEERS = [f"{library}-{mode}" for library in ("hf", "trl") for mode in MODES if (library, mode) != ("hf", "packing")]


@dataclass(frozen=True)
class Job:
    """What all contestants share. The timed steps are one pass over the chats, and follow those of the warm-up."""

    folder: str  # holds chats.jsonl, and the same as tokens in examples.json
    model: str
    device: str
    precision: str
    rate: float
    batch: int
    warm_up: int
    steps: int
    micro_tokens: int  # in one of our micro-batches
    micro_chats: int  # in one of a tuned peer's

    def examples(self) -> list[dict[str, list[int]]]:
        return json.loads(Path(self.folder, "examples.json").read_text())

    def weights(self, contestant: str) -> Path:
        return Path(self.folder, contestant, "lm")


class Meter:
    """Reads the clock when the warm-up ends, and the clock and the memory after the last step, before any save."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.figures: dict[str, Any] = {}

    def after_step(self, done: int) -> None:
        if done == self.job.warm_up:
            self.start = self._now()
        if done == self.job.warm_up + self.job.steps:
            self.figures = {"seconds": self._now() - self.start, "peak_bytes": self._peak_bytes()}

    def _now(self) -> float:
        if self.job.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _peak_bytes(self) -> int:
        if self.job.device == "cuda":
            return torch.cuda.max_memory_allocated()
        return peak_rss()


def peak_rss() -> int:
    """Of this program alone. getrusage would count the process that started it."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def run_ours(job: Job) -> dict[str, Any]:
    import scaletrain as st
    from scaletrain.cli import main
    from scaletrain.recipes.causal_lm import CausalLM

    meter = Meter(job)
    examples = job.examples()

    class Timing(st.Callback):
        def after_step(self, trainer: st.Trainer) -> None:
            meter.after_step(trainer.step)

    class InOrder(CausalLM):
        """The recipe, on the steps that the peers take."""

        def data(self) -> dict[str, st.Data]:
            data = super().data()["train"]
            for index, example in enumerate(examples):
                tokens, labels = data.dataset[index]
                assert {"input_ids": tokens.tolist(), "labels": labels.tolist()} == example, f"chat {index} differs"
            return {"train": replace(data, shuffle=False)}

        def evaluate(self, ev: st.Evaluation) -> None:
            """The judge does that."""

        def callbacks(self) -> list[st.Callback]:
            return [*super().callbacks(), Timing()]

    folder = Path(job.folder, OURS)
    config = {
        "output_dir": folder / "run",
        "precision": job.precision,
        "steps": job.warm_up + job.steps,
        "batch_size": job.batch,
        "micro_batch_tokens": job.micro_tokens,
        "optimizer": {"type": "AdamW", "lr": job.rate, "weight_decay": 0, "clip_norm": 1, "schedule": "linear"},
        "loader": {"workers": 0},
    }
    chats = str(Path(job.folder, "chats.jsonl"))
    task = InOrder(job.model, chats, LONGEST, chat_template="chatml", pack=True, cache_dir=str(folder / "cache"))
    st.train(config, task)
    assert main(["export", str(folder / "run"), str(folder / "export")]) == 0
    (folder / "export/lm").rename(job.weights(OURS))
    tokens = sum(len(example["input_ids"]) for example in examples)
    return meter.figures | {"tokens": tokens, "places": tokens, "leaks": False}  # with pack=True, a leak is an error


def peer_settings(job: Job, library: str, mode: str) -> dict[str, Any]:
    """The training arguments. The chats are stored in random order, so "sequential" stands for the default sampler."""
    settings: dict[str, Any] = {
        "max_steps": job.warm_up + job.steps,
        "learning_rate": job.rate,
        "bf16": job.precision == "bf16",
        "use_cpu": job.device == "cpu",
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    micro = 8 if mode == "defaults" else job.micro_chats
    rounds = job.batch // micro
    if mode != "defaults":
        settings["gradient_checkpointing"] = False
    if mode == "rebalanced":
        settings["train_sampling_strategy"] = "batch_rebalance"
        rounds = min(2 * rounds, job.batch)  # it saves padding only by cutting a step
        micro = job.batch // rounds
    if mode == "padding-free" and library == "trl":
        settings["padding_free"] = True
    if mode == "packing":
        settings["packing"] = True
        tokens = sum(len(example["input_ids"]) for example in job.examples())
        rows = max(1, round(tokens / job.steps / LONGEST))
        rounds = min(rounds, rows)
        micro = round(rows / rounds)
    return settings | {"per_device_train_batch_size": micro, "gradient_accumulation_steps": rounds}


def grouped(examples: list[Any], batch: int) -> list[Any]:
    """In the order of group_by_length on a large set. On one this small, it would sort each step by itself only."""
    from transformers.trainer_pt_utils import get_length_grouped_indices

    lengths = [len(example["input_ids"]) for example in examples]
    order = get_length_grouped_indices(lengths, batch, mega_batch_mult=50, generator=torch.manual_seed(0))
    return [examples[index] for index in order]


def run_peer(job: Job, name: str) -> dict[str, Any]:
    sys.modules["deepspeed"] = None  # type: ignore[assignment]  # Accelerate would import it, at the peer's cost
    library, mode = name.split("-", 1)
    settings = peer_settings(job, library, mode)
    examples = job.examples()
    if mode == "grouped":
        examples = grouped(examples, job.batch)
    attention = "sdpa"
    if mode in ("padding-free", "packing") and transformers.utils.is_flash_attn_2_available():
        attention = "flash_attention_2"
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(job.model, dtype=torch.float32, attn_implementation=attention)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model, pad_token=PAD)

    folder = str(Path(job.folder, name))
    if library == "trl":
        import datasets
        import trl

        arguments = trl.SFTConfig(folder, **settings)
        dataset = datasets.Dataset.from_list(examples)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    else:
        collator: Any = transformers.DataCollatorForSeq2Seq(tokenizer)
        if mode == "padding-free":
            collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=attention != "sdpa")
        trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **settings), collator, examples)

    if mode == "rebalanced":
        sampler = trainer._get_train_sampler()
        sampler.shuffle = False  # so that it takes the others' steps
        trainer._get_train_sampler = lambda *_: sampler
    figures = train_peer(trainer, job, tokenizer.pad_token_id)
    model.save_pretrained(job.weights(name))
    return figures


def train_peer(trainer: Any, job: Job, pad: int) -> dict[str, Any]:
    meter = Meter(job)
    timed = []  # the micro-batches. They are counted afterwards, since that makes the host wait for a GPU.
    training_step = trainer.training_step

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
            meter.after_step(state.global_step)

    def noting(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if trainer.state.global_step >= job.warm_up:
            timed.append(dict(inputs))
        return training_step(model, inputs, *args, **kwargs)

    trainer.training_step = noting
    trainer.add_callback(Timing())
    trainer.train()
    return meter.figures | {
        "tokens": sum(int((inputs["input_ids"] != pad).sum()) for inputs in timed),
        "places": sum(inputs["input_ids"].numel() for inputs in timed),
        "leaks": leaks(trainer.model, timed, job),
    }


@torch.no_grad()
def leaks(model: Any, micro_batches: list[dict[str, Any]], job: Job) -> bool:
    """Whether a change to the first chat of a joined row reaches the others."""
    for inputs in micro_batches:
        if "position_ids" not in inputs:
            continue
        starts = (inputs["position_ids"][0] == 0).nonzero().flatten().tolist()
        if len(starts) < 2:
            continue
        inputs = {key: value for key, value in inputs.items() if key != "labels"}
        changed = inputs["input_ids"].clone()
        changed[0, : starts[1]] = 5
        with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16"):
            before = model.base_model(**inputs).last_hidden_state
            after = model.base_model(**inputs | {"input_ids": changed}).last_hidden_state
        return not torch.allclose(before[0, starts[1] :], after[0, starts[1] :], atol=1e-4)
    return False


def main() -> None:
    name, folder = sys.argv[1:]
    job = Job(**json.loads(Path(folder, "job.json").read_text()))
    if name == OURS:
        figures = run_ours(job)
    else:
        figures = run_peer(job, name)
    Path(folder, f"{name}.json").write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
