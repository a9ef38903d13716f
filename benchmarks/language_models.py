"""Speed and memory of GPT-2 124M and a Llama of 1.2B parameters on one GPU, in bf16 and compiled, beside two peers."""

import argparse
import json
import logging
import multiprocessing
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader

import scaletrain as st
from common import forget_accelerate, hardware
from scaletrain.distributed.device import peak_flops, peak_memory, release_memory, reset_peak_memory, synchronize
from scaletrain.distributed.world import World
from scaletrain.reporting.console import table

WARM_UP = 4  # steps that are not timed
TURNS = 5
RATE = 1e-4


@dataclass(frozen=True)
class Job:
    """A model with random weights, and its batches."""

    kind: str
    sizes: dict[str, Any]
    length: int
    batch: int
    micro: int
    steps_per_turn: int

    @property
    def config(self) -> Any:
        return transformers.AutoConfig.for_model(self.kind, use_cache=False, **self.sizes)

    @property
    def steps(self) -> int:
        return WARM_UP + TURNS * self.steps_per_turn + 2

    def build(self, device: torch.device | str) -> Any:
        torch.manual_seed(0)
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(self.config)

    def examples(self) -> list[torch.Tensor]:
        """Text as bytes, so that there is something to learn."""
        text = torch.tensor(list("\n".join(topics.values()).encode()))
        starts = torch.randint(len(text) - self.length, (self.steps * self.batch,), generator=torch.manual_seed(0))
        return [text[start : start + self.length].clone() for start in starts]

    def flops_per_token(self) -> int:
        """Six for each weight in a matrix product, and attention without its mask."""
        config = self.config
        products = (nn.Linear, transformers.Conv1D)
        weights = sum(layer.weight.numel() for layer in self.build("meta").modules() if isinstance(layer, products))
        return 6 * weights + 12 * config.num_hidden_layers * config.hidden_size * self.length


GPT2 = {"vocab_size": 50304, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
LLAMA |= {"vocab_size": 128256, "tie_word_embeddings": True}
TINY = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 256}
JOBS = {
    "gpt2": Job("gpt2", GPT2, length=1024, batch=64, micro=32, steps_per_turn=5),
    "llama": Job("llama", LLAMA, length=2048, batch=16, micro=8, steps_per_turn=2),
    "tiny": Job("llama", TINY, length=8, batch=4, micro=2, steps_per_turn=2),
}


class Done(BaseException):
    """Leaves a loop once it is timed, before it would save."""


class Clock:
    """Times turns of steps, and notes the loss of the last step before them."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        self.step = -1
        self.marks: list[float] = []
        self.loss = torch.zeros((), device=device)
        self.own_mfu: float | None = None  # as scaletrain reports it

    def tick(self) -> None:
        """At the start of each step."""
        self.step += 1
        if self.step == WARM_UP:
            self.early_loss = self.loss.item()
            reset_peak_memory(self.device)  # compiling takes memory of its own
        if self.step >= WARM_UP and (self.step - WARM_UP) % self.job.steps_per_turn == 0:
            synchronize(self.device)
            self.marks.append(time.perf_counter())
        if len(self.marks) > TURNS:
            raise Done

    def speeds(self) -> list[float]:
        """Tokens a second, in each turn."""
        tokens = self.job.steps_per_turn * self.job.batch * self.job.length
        return [tokens / (end - start) for start, end in zip(self.marks, self.marks[1:], strict=False)]


def next_token_loss(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    labels = F.pad(tokens[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class Pretraining(st.Task):
    def __init__(self, job: Job, clock: Clock | None = None) -> None:
        self.job, self.clock = job, clock

    def models(self) -> dict[str, Any]:
        return {"lm": partial(self.job.build, self.clock.device if self.clock else "cpu")}

    def data(self) -> dict[str, st.Data]:
        return {"train": st.Data(self.job.examples(), shuffle=False)}

    def count(self, batch: torch.Tensor) -> int:
        return batch[:, 1:].numel()

    def loss(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        loss = next_token_loss(ctx.models["lm"](input_ids=batch).logits, batch)
        if self.clock:
            self.clock.loss = loss.detach()
        return loss

    def train_step(self, step: st.Step) -> None:
        if self.clock:
            self.clock.tick()
        super().train_step(step)


def settings(job: Job, folder: str, backend: str) -> dict[str, Any]:
    config = {"output_dir": folder, "backend": backend, "precision": "bf16", "compile": True, "steps": job.steps}
    config |= {"batch_size": job.batch, "micro_batch_size": job.micro, "optimizer": {"lr": RATE, "clip_norm": 1.0}}
    return config | {"log": {"first_steps": WARM_UP}}


def through_scaletrain(backend: str, job: Job, clock: Clock) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with suppress(Done):
            st.train(settings(job, folder, backend), Pretraining(job, clock))
        last_row = Path(folder, "metrics.jsonl").read_text().splitlines()[-1]
        clock.own_mfu = json.loads(last_row).get("speed/mfu")


class WithLoss(nn.Module):
    """Each block is compiled, and so are the last norm and the head with the loss."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        body = model.base_model
        self.blocks = list(body.h if hasattr(body, "h") else body.layers)
        for unit in (*self.blocks, body.ln_f if hasattr(body, "ln_f") else body.norm):
            unit.forward = torch.compile(unit.forward)
        self.tail = torch.compile(lambda hidden, tokens: next_token_loss(model.lm_head(hidden), tokens))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.tail(self.model.base_model(input_ids=tokens).last_hidden_state, tokens)


def raw_loop(sharded: bool, job: Job, clock: Clock) -> None:
    """Fused AdamW, pinned batches from workers, and no wait for the device."""
    device = clock.device
    model = WithLoss(job.build(device))
    if sharded:
        for unit in (*model.blocks, model):
            fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False))
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    on_gpu = device.type == "cuda"
    batches = iter(DataLoader(job.examples(), job.micro, num_workers=2 * on_gpu, pin_memory=on_gpu))
    rounds = job.batch // job.micro
    while True:
        clock.tick()
        for _ in range(rounds):
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(next(batches).to(device, non_blocking=True))
            clock.loss = loss.detach()
            (loss / rounds).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def hf_trainer(job: Job, clock: Clock) -> None:
    class Ticking(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            clock.tick()

    class Noting(transformers.Trainer):
        def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            share = super().training_step(*args, **kwargs)
            clock.loss = share * (job.batch // job.micro)
            return share

    on_gpu = clock.device.type == "cuda"
    forget_accelerate()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=job.steps,
            per_device_train_batch_size=job.micro,
            gradient_accumulation_steps=job.batch // job.micro,
            learning_rate=RATE,
            weight_decay=0.01,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            bf16=True,
            torch_compile=True,
            use_cpu=not on_gpu,
            dataloader_num_workers=2 * on_gpu,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        examples = [{"input_ids": tokens, "labels": tokens} for tokens in job.examples()]
        try:
            Noting(job.build(clock.device), arguments, train_dataset=examples, callbacks=[Ticking()]).train()
        finally:
            forget_accelerate()


LOOPS: dict[str, Callable[[Job, Clock], None]] = {
    "ddp": partial(through_scaletrain, "ddp"),
    "raw": partial(raw_loop, False),
    "fsdp": partial(through_scaletrain, "fsdp"),
    "raw fsdp": partial(raw_loop, True),
    "zero2": partial(through_scaletrain, "zero2"),
    "HF Trainer": hf_trainer,  # last, since it changes torch's global settings
}
PEERS = {"ddp": ["raw", "HF Trainer"], "fsdp": ["raw fsdp", "HF Trainer"], "zero2": ["HF Trainer"]}


@dataclass(frozen=True)
class Measured:
    speeds: list[float]
    peak_bytes: int | None
    loss: float
    own_mfu: float | None

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)


def measure(loop: Callable[[Job, Clock], None], job: Job, device: torch.device) -> Measured:
    torch.compiler.reset()
    release_memory()
    clock = Clock(job, device)
    with suppress(Done):
        loop(job, clock)
    return Measured(clock.speeds(), peak_memory(device), clock.early_loss, clock.own_mfu)


def planned_peaks(job: Job) -> dict[str, int]:
    report = st.plan(settings(job, "unused", "ddp"), Pretraining(job))
    return {backend: report[backend]["without_checkpointing"]["peak_bytes"] for backend in PEERS}


def describe(name: str, results: dict[str, Measured], planned: dict[str, int], device: torch.device) -> str:
    job, peak = JOBS[name], peak_flops(device, torch.bfloat16)
    flops = job.flops_per_token()
    rows = [[name, "tokens/s", "spread", "MFU", "as logged", "peak GB", "planned", "loss", "speed over"]]
    for loop, own in results.items():
        spread = (max(own.speeds) - min(own.speeds)) / own.speed
        row = [f"  {loop}", f"{own.speed:,.0f}", f"{spread:.1%}"]
        row.append(f"{own.speed * flops / peak:.1%}" if peak else "")
        row.append(f"{own.own_mfu:.1%}" if own.own_mfu else "")
        row.append(f"{own.peak_bytes / 1e9:.1f}" if own.peak_bytes else "")
        row.append(f"{planned[loop] / own.peak_bytes - 1:+.0%}" if own.peak_bytes and loop in planned else "")
        peers = [peer for peer in PEERS.get(loop, []) if peer in results]
        row += [f"{own.loss:.3f}", ", ".join(f"{peer} {own.speed / results[peer].speed:.3f}" for peer in peers)]
        rows.append(row)
    return table(rows)


def measure_all(loops: list[str], results: dict[str, dict[str, Measured]], device: torch.device) -> bool:
    """Fills `results` for each of its models. Returns whether any loop failed."""
    failed = False
    for loop in loops:
        for name, own in results.items():
            started = time.monotonic()
            try:
                own[loop] = measure(LOOPS[loop], JOBS[name], device)
                print(f"{name}, {loop}: {own[loop].speed:,.0f} tokens/s after {time.monotonic() - started:.0f} s")
            except Exception:
                failed = True
                print(f"{name}, {loop}: FAILED\n{traceback.format_exc(-8)}")
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="gpt2,llama", help="default: %(default)s")
    parser.add_argument("--loops", default=",".join(LOOPS), help="default: %(default)s")
    options = parser.parse_args()
    logging.getLogger("scaletrain").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    results: dict[str, dict[str, Measured]] = {name: {} for name in options.models.split(",")}
    # Planning needs a process that hasn't used the GPU.
    planner = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    plans = {name: planner.submit(planned_peaks, JOBS[name]) for name in results}
    world = World()
    world.require_process_group()
    print(hardware(world.device, 1), flush=True)
    try:
        failed = measure_all(options.loops.split(","), results, world.device)
    except KeyboardInterrupt:  # out of time; what there is is still worth having
        failed = True
    for name, own in results.items():
        print(describe(name, own, plans[name].result(), world.device))
        losses = [measured.loss for measured in own.values()]
        if losses and not max(losses) < 1.05 * min(losses):
            failed = True
            print("The loops didn't learn alike.")
    return failed


if __name__ == "__main__":
    sys.exit(main())
