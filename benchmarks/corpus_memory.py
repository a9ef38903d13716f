"""Peak memory and time of the language-model recipe on a large corpus, beside those on 1 MB of the same kind.

Each corpus is started twice, in fresh processes: the first start tokenizes it, and the second finds the cache. Memory
is sampled over the whole tree of processes. "RSS" counts the pages that they share once for each, mapped ones included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

MIB = 2**20
LIMIT_MIB = 300
FILES = {"jsonl": "jsonl", "chat": "jsonl", "text": "txt", "one-line": "txt", "array": "json", "parquet": "parquet"}


class Start(NamedTuple):
    seconds: float
    rss: int
    pss: int


def documents(megabytes: float) -> Iterator[str]:
    """Made-up words, as frequent as a language's are."""
    generator = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = np.array(["".join(generator.choice(letters, generator.integers(2, 9))) for _ in range(20_000)], object)
    left = megabytes * 1e6
    while left > 0:
        ranks = (len(words) ** generator.random(generator.integers(20, 600))).astype(int)
        document = " ".join(words[ranks]) + "."
        left -= len(document)
        yield document


def write_corpus(path: Path, kind: str, megabytes: float) -> None:
    if kind == "parquet":
        import pyarrow
        import pyarrow.parquet

        table = pyarrow.table({"text": pyarrow.array(documents(megabytes), pyarrow.large_string())})
        pyarrow.parquet.write_table(table, path)  # by default a row group has a million rows
        return
    with open(path, "w") as file:
        for number, text in enumerate(documents(megabytes)):
            if kind == "chat":
                turns = [{"role": "user", "content": text[:40]}, {"role": "assistant", "content": text[40:]}]
                file.write(json.dumps({"messages": turns}) + "\n")
            elif kind == "jsonl":
                file.write(json.dumps({"text": text}) + "\n")
            elif kind == "array":
                file.write("[,"[bool(number)] + json.dumps({"text": text}))
            else:
                file.write(text + {"text": "\n\n", "one-line": " "}[kind])
        if kind == "array":
            file.write("]")


def write_model(folder: Path) -> None:
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    from scaletrain.recipes.corpus import open_tokenizer

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(documents(2), 8192, show_progress=False, special_tokens=["<|im_start|>", "<|im_end|>"])
    folder.mkdir()
    trained.save(str(folder / "tokenizer.json"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|im_end|>")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    open_tokenizer(str(folder), "chatml").save_pretrained(folder)


def measure(config: Path, cache: Path, ranks: int) -> Start:
    words = [sys.executable, "-m", "scaletrain", "train", str(config), "--nproc", str(ranks)]
    began = time.monotonic()
    rss = pss = 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(words, stdout=output, stderr=output, env=os.environ | {"SCALETRAIN_CACHE": str(cache)})
        while process.poll() is None:
            with suppress(psutil.Error):  # one of them has just ended
                figures = [member.memory_full_info() for member in [process, *process.children(recursive=True)]]
                rss = max(rss, sum(figure.rss for figure in figures))
                pss = max(pss, sum(figure.pss for figure in figures))
            time.sleep(0.2)
        if process.returncode:
            output.seek(0)
            raise subprocess.SubprocessError(output.read())
    return Start(time.monotonic() - began, rss, pss)


def two_starts(folder: Path, kind: str, megabytes: float, options: argparse.Namespace) -> list[Start]:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        data = scratch / f"corpus.{FILES[kind]}"
        write_corpus(data, kind, megabytes)
        starts = []
        for number in range(2):
            config = {
                "task": "scaletrain.recipes.causal_lm:CausalLM",
                "task_args": {"model": str(folder / "model"), "data": str(data), "max_length": 128},
                "output_dir": str(scratch / f"run-{number}"),
                "steps": options.steps,
                "batch_size": 16,
                "micro_batch_size": 4,
                "loader": {"workers": options.workers},
            }
            (scratch / "config.json").write_text(json.dumps(config))
            starts.append(measure(scratch / "config.json", scratch / "cache", options.ranks))
        return starts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--kind", choices=FILES, default="jsonl")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--workers", type=int, default=1, help="loader workers of each rank")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_model(Path(name, "model"))
        small = two_starts(Path(name), options.kind, 1, options)
        large = two_starts(Path(name), options.kind, options.megabytes, options)

    print(f"{options.kind}, {options.ranks} rank(s) with {options.workers} worker(s), {options.steps} steps")
    print(f"{'corpus':>10} {'start':>6} {'seconds':>8} {'RSS MiB':>8} {'PSS MiB':>8}")
    for megabytes, starts in ((1, small), (options.megabytes, large)):
        for number, start in enumerate(starts, 1):
            print(f"{megabytes:7g} MB {number:6} {start.seconds:8.1f} {start.rss / MIB:8.0f} {start.pss / MIB:8.0f}")
    more = (max(start.rss for start in large) - max(start.rss for start in small)) / MIB
    print(f"The large corpus takes {more:.0f} MiB more RSS; the limit is {LIMIT_MIB}.")
    print(f"Its second start takes {large[1].seconds / small[1].seconds:.2f} times as long as the small one's.")
    return int(more >= LIMIT_MIB)


if __name__ == "__main__":
    sys.exit(main())
