"""A step of 4,096 tokens with a 49,152-word vocabulary on a tiny Llama: st.chunked_cross_entropy against full logits.

Each run has a process of its own, whose whole peak counts. Every token has a label.
"""

import argparse
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from fine_tuning_contestants import peak_rss

import scaletrain as st
from common import hardware, spread
from scaletrain.reporting.console import table

MIB = 2**20
TARGET_MIB = 1300
WARM_UP = 2  # steps that are not timed
LENGTH = 512


class NextToken(st.Task):
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.starts: list[float] = []  # of the steps

    def models(self) -> dict[str, st.Model]:
        width = self.options.width
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=self.options.vocabulary, tie_word_embeddings=True, **sizes)
        return {"lm": st.Model(lambda: transformers.LlamaForCausalLM(config))}

    def data(self) -> dict[str, torch.Tensor]:
        return {"train": torch.randint(self.options.vocabulary, (self.options.tokens // LENGTH, LENGTH + 1))}

    def train_step(self, step: st.Step) -> None:
        self.starts.append(time.perf_counter())
        super().train_step(step)

    def loss(self, batch: torch.Tensor, ctx: st.Context) -> torch.Tensor:
        model = ctx.models["lm"]
        hidden = model.model(input_ids=batch[:, :-1], use_cache=False).last_hidden_state
        if self.options.kind == "chunked":
            return st.chunked_cross_entropy(hidden, model.lm_head.weight, batch[:, 1:])
        return F.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), batch[:, 1:].flatten())


def measure(options: argparse.Namespace) -> dict[str, Any]:
    logging.getLogger("scaletrain").setLevel(logging.ERROR)
    task = NextToken(options)
    with tempfile.TemporaryDirectory() as folder:
        config = {"output_dir": folder, "precision": options.precision, "loader": {"workers": 0}}
        config |= {"steps": WARM_UP + options.steps + 1, "batch_size": options.tokens // LENGTH}
        result = st.train(config | {"log": {"every_steps": 1}}, task)
    seconds = [end - start for start, end in pairwise(task.starts[WARM_UP:])]
    return {"peak": peak_rss() / MIB, "seconds": seconds, "loss": result.metrics["lm/loss"]}


def in_new_process(kind: str) -> dict[str, Any]:
    command = [sys.executable, *sys.argv, "--kind", kind]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help=f"in rows of {LENGTH}; default: %(default)s")
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--steps", type=int, default=5, help="that are timed; default: %(default)s")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--kind", choices=["chunked", "full"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if torch.cuda.is_available():
        parser.error("this measures the host's memory, so run it with CUDA_VISIBLE_DEVICES= set to nothing")
    if options.kind:
        print(json.dumps(measure(options)))
        return

    chunked, full = in_new_process("chunked"), in_new_process("full")
    rows = [["loss", "peak RSS, MiB", "seconds per step", "last loss"]]
    for name, figures in (("chunked", chunked), ("full logits", full)):
        rows.append([name, f"{figures['peak']:,.0f}", spread(figures["seconds"]), f"{figures['loss']:.5f}"])
    ratio = statistics.median(chunked["seconds"]) / statistics.median(full["seconds"])
    print(f"{hardware(torch.device('cpu'), 1)}, {options.precision}\n{table(rows)}")
    print(f"The chunked loss peaks at {chunked['peak']:,.0f} MiB; the target is under {TARGET_MIB:,}.")
    print(f"Its step takes {ratio:.2f} of the time with full logits; the target is 1 or less.")
    if not abs(chunked["loss"] / full["loss"] - 1) < 1e-3:
        sys.exit("The two didn't learn alike.")


if __name__ == "__main__":
    main()
