"""Randomness as a function of position, so that no generator's state has to be stored or kept in step."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*position: int | str) -> int:
    """A 63-bit seed that depends on `position` alone, in every process and release."""
    text = "/".join(map(str, position))
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed torch, NumPy and `random`, and the generator of `device`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    seed_torch(seed, device)


def seed_torch(seed: int, device: torch.device | None) -> None:
    """Seed torch's generators for the CPU and for `device`."""
    # torch.manual_seed visits every kind of device, which is too slow to do for each example.
    for generator in torch_generators(device):
        generator.manual_seed(seed)


def torch_generators(device: torch.device | None) -> list[torch.Generator]:
    """The CPU's default generator, and that of `device`."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    return generators


def draw_seed() -> int:
    """A seed from the CPU's generator, so that nothing waits for a GPU."""
    return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Afterwards, the generators that `seed_all` sets go on from where they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state(legacy=False)
    gpus = []
    if device.type == "cuda":
        gpus.append(device.index)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
