"""Trains the recipes to their targets, on two ranks of a sharded backend."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import matplotlib
import torch

CONFIGS = Path(__file__).parent.parent / "configs"
RANKS = 1 if torch.cuda.device_count() == 1 else 2


def scaletrain(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "scaletrain", *map(str, words)], check=True)


def train(recipe: str, options: argparse.Namespace, *settings: str) -> list[dict[str, float]]:
    shutil.rmtree(folder := options.out / recipe, ignore_errors=True)
    sets = [f"--set={setting}" for setting in (f"output_dir={folder}", f"backend={options.backend}", *settings)]
    scaletrain("train", CONFIGS / f"{recipe}.json", *sets, "--set=precision=fp32", f"--nproc={RANKS}")
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def gpt(options: argparse.Namespace) -> tuple[bool, str]:
    """nanoGPT's CPU size, with its last tenth held out."""
    schedule = 'optimizer.schedule={"type": "cosine", "warmup_steps": 100, "min_factor": 0.05}'
    sizes = ["steps=2000", "batch_size=12", "eval.every_steps=null", "log.every_steps=200"]
    loss = train("gpt", options, f"task_args.text={options.text}", schedule, *sizes)[-1]["val/loss"]
    return loss <= 1.88, f"validation loss {loss:.3f}; the target is 1.88"


def classifier(options: argparse.Namespace) -> tuple[bool, str]:
    settings = [f"task_args.data={options.fashion}", "eval.every_epochs=null"]
    accuracy = train("classifier", options, *settings)[-1]["test/accuracy"]
    return accuracy >= 0.92, f"test accuracy {accuracy:.4f}; the target is 0.92"


def super_resolution(options: argparse.Namespace) -> tuple[bool, str]:
    """It is tested on a photograph that training and validation never see."""
    (folder := options.out / "unseen").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg"), folder)
    row = train("super-resolution", options, f"task_args.test_images={folder}")[-1]
    figures = [
        f"{name} {row[f'{name}/psnr']:.2f} dB against {row[f'{name}/bicubic_psnr']:.2f}" for name in ("val", "test")
    ]
    return row["test/psnr"] > row["test/bicubic_psnr"], f"{', '.join(figures)} for bicubic, at step {row['step']}"


def gan(options: argparse.Namespace) -> tuple[bool, str]:
    train("gan", options)
    return True, f"look at {max((options.out / 'gan/samples').iterdir())}"


def vqgan(options: argparse.Namespace) -> tuple[bool, str]:
    row = train("vqgan", options)[-1]
    figures = f"L1 error {row['val/l1'] / 2:.3f} of the range, perplexity {row['val/perplexity']:.0f}"
    return True, f"{figures}; look at {max((options.out / 'vqgan/samples').iterdir())}"


def causal_lm(options: argparse.Namespace) -> tuple[bool, str]:
    from transformers import pipeline

    first, *_, last = train("causal-lm", options, "steps=30")
    scaletrain("export", options.out / "causal-lm", out := options.out / "causal-lm-export")
    text = pipeline("text-generation", str(out / "lm"))("The statement", max_new_tokens=20, do_sample=False)[0]
    losses = f"validation loss {first['val/loss']:.2f} to {last['val/loss']:.2f}"
    return last["val/loss"] < first["val/loss"], f"{losses}; the export writes {text['generated_text']!r}"


def main() -> None:
    checks = {check.__name__: check for check in (gpt, classifier, super_resolution, gan, vqgan, causal_lm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"default: all of {', '.join(checks)}")
    parser.add_argument("--text", type=Path, help="tiny Shakespeare, for gpt")
    parser.add_argument("--fashion", default="/usr/share/datasets/fashion-mnist", help="from dataset-fashion-mnist")
    parser.add_argument("--backend", default="fsdp")
    parser.add_argument("--out", type=Path, default=Path("runs/quality"), help="earlier results there are replaced")
    options = parser.parse_args()
    if unknown := set(names := options.recipes or checks) - set(checks):
        parser.error(f"there is no recipe {min(unknown)}")
    if "gpt" in names and not options.text:
        parser.error("gpt needs --text")
    results = []
    for name in names:
        start = time.monotonic()
        results.append((name, *checks[name](options), time.monotonic() - start))
    for name, met, figures, seconds in results:
        print(f"{name}{'' if met else ' MISSED'}: {figures} ({seconds:.0f} s)")
    sys.exit(not all(met for _, met, _, _ in results))


if __name__ == "__main__":
    main()
