"""Writes a batch of sample images as one grid in a PNG file."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image

_MIN_TILE = 32  # pixels; smaller images are enlarged, or nobody could see them


def write_grid(path: Path, images: torch.Tensor, columns: int | None) -> None:
    """`images` is (N, 1 or 3, height, width), with values from 0 to 1."""
    images = images.detach().float().cpu()
    images = images.nan_to_num().clamp(0, 1)
    images = images.expand(-1, 3, -1, -1)  # grey becomes RGB
    zoom = max(1, _MIN_TILE // max(images.shape[2:]))
    enlarged = images.repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    tiles = F.pad(enlarged, (1, 1, 1, 1), value=0.5)  # a grey border
    columns = columns or math.ceil(math.sqrt(len(tiles)))
    blank_tiles = -len(tiles) % columns  # that fill the last row
    tiles = F.pad(tiles, (0, 0, 0, 0, 0, 0, 0, blank_tiles), value=0.5)
    rows = [torch.cat(list(row), dim=2) for row in tiles.split(columns)]
    grid = torch.cat(rows, dim=1)
    pixels = grid.mul(255).round().byte()
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(path)
