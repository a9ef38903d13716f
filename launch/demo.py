"""Trains the GPT recipe under three backends, then the GAN, and prints the final losses side by side."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch

CONFIGS = Path(__file__).parent.parent / "configs"
BACKENDS = ["ddp", "fsdp", "zero3-offload"]
RANKS = 1 if torch.cuda.device_count() == 1 else 2  # two ranks can't share a GPU


def train(recipe: str, backend: str, folder: Path, *settings: str) -> dict[str, float]:
    command = [sys.executable, "-m", "scaletrain", "train", CONFIGS / f"{recipe}.json"]
    command += [CONFIGS / f"backends/{backend}.json", f"--nproc={RANKS}"]
    command += [f"--set={setting}" for setting in (f"output_dir={folder}", *settings)]
    print(f"\n== {recipe} on {backend} ==", flush=True)
    if code := subprocess.call(command):
        sys.exit(code)
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


def main() -> None:
    start, parent = time.monotonic(), Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    gpt = {backend: train("gpt", backend, parent / f"gpt-{backend}", "steps=50") for backend in BACKENDS}
    gan = train("gan", "ddp", parent / "gan")
    print(f"\nGPT after 50 steps on {RANKS} rank(s)\n{'':12}" + "".join(f"{backend:>15}" for backend in gpt))
    for name in ("gpt/loss", "val/loss"):
        print(f"{name:12}" + "".join(f"{row[name]:15.5f}" for row in gpt.values()))
    print(f"\nGAN after {gan['step']} steps: g/loss {gan['g/loss']:.3f}, d/loss {gan['d/loss']:.3f}")
    print(f"Its samples are in {parent / 'gan/samples'}. The demo took {time.monotonic() - start:.0f} s.")


if __name__ == "__main__":
    main()
