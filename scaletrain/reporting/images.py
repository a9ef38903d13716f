"""Sample grids."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image

_MIN_TILE = 32  # pixels; smaller images are enlarged, or nobody could see them


def write_grid(path: Path, images: torch.Tensor, columns: int | None) -> None:
    """`images` is (N, 1 or 3, height, width), with values from 0 to 1."""
    images = images.detach().float().cpu().nan_to_num().clamp(0, 1).expand(-1, 3, -1, -1)
    zoom = max(1, _MIN_TILE // max(images.shape[2:]))
    tiles = F.pad(images.repeat_interleave(zoom, 2).repeat_interleave(zoom, 3), (1, 1, 1, 1), value=0.5)
    columns = columns or math.ceil(math.sqrt(len(tiles)))
    tiles = F.pad(tiles, (0, 0, 0, 0, 0, 0, 0, -len(tiles) % columns), value=0.5)
    grid = torch.cat([torch.cat(list(row), dim=2) for row in tiles.split(columns)], dim=1)
    Image.fromarray(grid.mul(255).round().byte().permute(1, 2, 0).numpy()).save(path)
