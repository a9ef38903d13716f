"""Images for the recipes: from folders, from IDX files, or from scikit-learn's samples."""

import gzip
import logging
import math
import os
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import TensorDataset

import scaletrain as st

log = logging.getLogger("scaletrain")

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_SETS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SETS |= dict.fromkeys(("val", "valid", "validation"), "val")


def image_files(folder: str | Path) -> list[Path]:
    """The images in and below `folder`. Hidden files and others' files, such as Thumbs.db, are passed over."""
    if not (root := Path(folder).expanduser()).is_dir():
        raise st.UsageError(f"There is no folder {str(folder)!r}.")
    found = (Path(parent, name) for parent, _, names in os.walk(root, followlinks=True) for name in names)
    files = sorted(path for path in found if not _hidden(path.relative_to(root)))
    if not (images := [path for path in files if path.suffix.lower() in SUFFIXES]):
        raise st.UsageError(f"{root} holds no image. The known kinds are {', '.join(sorted(SUFFIXES))}.")
    if strays := sorted(set(files) - set(images)):
        log.info("Passing over %d file(s) in %s that are no images, such as %s.", len(strays), root, strays[0].name)
    return images


def _hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def read_image(path: Path, size: int | None = None) -> torch.Tensor:
    """RGB from 0 to 1, upright, and on white where it is transparent. With `size`, its centre at that size."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode == "F":  # a plain conversion would make 0 to 1 black
                raise ValueError("it holds floating-point values, whose range is unknown")
            if image.mode.startswith("I"):  # 16-bit grey, which a plain conversion would clip to white
                image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise st.UsageError(f"Can't read the image {path}: {error}. Mend or remove it.") from None
    image = ImageOps.fit(image, (size, size)) if size else image
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


class Labelled:
    """A folder with a subfolder of images for each class."""

    def __init__(self, folder: Path, size: int, classes: list[str] | None = None) -> None:
        self.size, self.files = size, image_files(folder)
        if loose := [path for path in self.files if path.parent == folder]:
            log.warning("%s and %d more lie in no class's folder, and are left out.", loose[0], len(loose) - 1)
        self.files = [path for path in self.files if path.parent != folder]
        names = [path.relative_to(folder).parts[0] for path in self.files]
        self.classes = classes or sorted(set(names))
        if len(self.classes) < 2 or (unknown := set(names) - set(self.classes)):
            fault = (
                "needs a subfolder for each class" if len(self.classes) < 2 else f"has the new class {min(unknown)!r}"
            )
            raise st.UsageError(f"{folder} {fault}.")
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = [numbers[name] for name in names]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return read_image(self.files[index], self.size), self.labels[index]


class Tiles:
    """Squares that don't overlap, cut from each image of a folder. Default: from two sample photographs."""

    def __init__(self, folder: str | None, size: int) -> None:
        self.size = size
        self.places: list[tuple[Path, int, int]] = []
        for path in image_files(folder) if folder else sorted(_sklearn_folder().glob("images/*.jpg")):
            height, width = self._shape(path)
            self.places += [
                (path, y, x) for y in range(0, height - size + 1, size) for x in range(0, width - size + 1, size)
            ]
        if not self.places:
            raise st.UsageError(f"No image in {folder or 'the samples'} is as large as a tile of {size} pixels.")
        self._decoded: dict[Path, torch.Tensor] = {}
        self._room = 2**28  # bytes, for decoded images

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> torch.Tensor:
        path, y, x = self.places[index]
        if (image := self._decoded.get(path)) is None:
            image = read_image(path)
            if image.nbytes <= self._room:
                self._decoded[path], self._room = image, self._room - image.nbytes
        return image[:, y : y + self.size, x : x + self.size]

    @staticmethod
    def _shape(path: Path) -> tuple[int, int]:
        try:
            with Image.open(path) as image:
                on_its_side = image.getexif().get(0x0112, 1) > 4
                return image.size if on_its_side else image.size[::-1]
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise st.UsageError(f"Can't read the image {path}: {error}. Mend or remove it.") from None


def read_idx(path: Path) -> torch.Tensor:
    """An IDX file of bytes, as MNIST's are, gzipped or not."""
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
    except (OSError, EOFError, zlib.error) as error:
        raise st.UsageError(f"Can't read {path}: {error}. Was it copied whole?") from None
    if raw[:3] != b"\0\0\x08" or len(raw) < 8:
        raise st.UsageError(f"{path} is not an IDX file of unsigned bytes.")
    start = 4 + 4 * raw[3]
    shape = [int.from_bytes(raw[at : at + 4], "big") for at in range(4, start, 4)]
    if len(raw) - start != math.prod(shape):
        raise st.UsageError(f"{path} should hold {shape} values, but has {len(raw) - start}. Was it copied whole?")
    return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=start).copy()).view(shape)


def labelled_sets(folder: str | None, size: int) -> tuple[dict[str, TensorDataset | Labelled], list[str]]:
    """Sets of (image, class number), and the classes' names. Default: scikit-learn's digits, a tenth held out."""
    if folder is None:
        images, labels = digits().tensors
        held = torch.arange(len(labels)) % 10 == 9
        parts = {"train": ~held, "val": held}
        return {name: TensorDataset(images[own], labels[own]) for name, own in parts.items()}, list("0123456789")
    root = Path(folder).expanduser()
    if sets := _idx_sets(root):
        return {**sets}, [str(number) for number in range(1 + int(max(own.tensors[1].max() for own in sets.values())))]
    folders = [path for path in sorted(root.glob("*")) if path.is_dir() and not _hidden(Path(path.name))]
    splits = {_SETS[path.name.lower()]: path for path in folders if path.name.lower() in _SETS}
    # A class may be called "train" too, but it holds images, where a set holds folders.
    if "train" not in splits or not any(path.is_dir() for path in splits["train"].iterdir()):
        return {"train": (train := Labelled(root, size))}, train.classes
    for other in set(folders) - set(splits.values()):
        log.warning("%s is left out: the sets are called train, val and test.", other)
    train = Labelled(splits.pop("train"), size)
    return {
        "train": train,
        **{name: Labelled(path, size, train.classes) for name, path in splits.items()},
    }, train.classes


def _idx_sets(root: Path) -> dict[str, TensorDataset]:
    sets = {}
    for name, marks in (("train", ["train"]), ("test", ["t10k", "test"])):
        found = [
            sorted(
                path
                for mark in marks
                for path in root.glob(f"*{mark}[-_]{kind}*idx*")
                if path.is_file() and path.name[0] != "."
            )
            for kind in ("images", "labels")
        ]
        if any(found):
            if not all(found):
                raise st.UsageError(f"{root} holds {max(found)[0].name}, but not both the images and the labels.")
            images, labels = read_idx(found[0][0]), read_idx(found[1][0])
            if images.ndim != 3 or labels.shape != images.shape[:1] or not len(labels):
                raise st.UsageError(
                    f"{found[0][0]} holds {list(images.shape)}, and its labels are {list(labels.shape)}."
                )
            sets[name] = TensorDataset(images[:, None] / 255, labels.long())
    if sets and "train" not in sets:
        raise st.UsageError(f"{root} holds IDX files for testing, but no train-images.")
    return sets


def digits() -> TensorDataset:
    _sklearn_folder()
    from sklearn.datasets import load_digits

    data = load_digits()
    return TensorDataset(torch.tensor(data.images, dtype=torch.float32)[:, None] / 16, torch.tensor(data.target).long())


def _sklearn_folder() -> Path:
    try:
        from sklearn import datasets
    except ImportError:
        raise st.UsageError(
            "This recipe's sample data needs the `recipes` extra, or: pip install scikit-learn"
        ) from None
    return Path(datasets.__file__).parent
