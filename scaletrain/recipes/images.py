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
# The set that a folder's name stands for.
_SETS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
}
_EXIF_ORIENTATION = 0x0112


def image_files(folder: str | Path) -> list[Path]:
    """The images in and below `folder`. Hidden files and others' files, such as Thumbs.db, are passed over."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise st.UsageError(f"There is no folder {str(folder)!r}.")
    found = []
    for parent, _, names in os.walk(root, followlinks=True):
        found += [Path(parent, name) for name in names]
    files = sorted(path for path in found if not _hidden(path.relative_to(root)))
    images = [path for path in files if path.suffix.lower() in SUFFIXES]
    if not images:
        raise st.UsageError(f"{root} holds no image. The known kinds are {', '.join(sorted(SUFFIXES))}.")
    strays = sorted(set(files) - set(images))
    if strays:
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
                grey = (np.asarray(image) / 257).round().clip(0, 255)
                image = Image.fromarray(grey.astype(np.uint8))
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise st.UsageError(f"Can't read the image {path}: {error}. Mend or remove it.") from None
    if size:
        image = ImageOps.fit(image, (size, size))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


class Labelled:
    """A folder with a subfolder of images for each class."""

    def __init__(self, folder: Path, size: int, classes: list[str] | None = None) -> None:
        self.size = size
        files = image_files(folder)
        loose = [path for path in files if path.parent == folder]
        if loose:
            log.warning("%s and %d more lie in no class's folder, and are left out.", loose[0], len(loose) - 1)
        self.files = [path for path in files if path.parent != folder]
        names = [path.relative_to(folder).parts[0] for path in self.files]
        self.classes = classes or sorted(set(names))
        if len(self.classes) < 2:
            raise st.UsageError(f"{folder} needs a subfolder for each class.")
        unknown = set(names) - set(self.classes)
        if unknown:
            raise st.UsageError(f"{folder} has the new class {min(unknown)!r}.")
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
        for path in _photographs(folder):
            height, width = self._shape(path)
            for y in range(0, height - size + 1, size):
                for x in range(0, width - size + 1, size):
                    self.places.append((path, y, x))
        if not self.places:
            raise st.UsageError(f"No image in {folder or 'the samples'} is as large as a tile of {size} pixels.")
        self._decoded: dict[Path, torch.Tensor] = {}
        self._room = 2**28  # bytes, for decoded images

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> torch.Tensor:
        path, y, x = self.places[index]
        image = self._decoded.get(path)
        if image is None:
            image = read_image(path)
            if image.nbytes <= self._room:
                self._decoded[path] = image
                self._room -= image.nbytes
        return image[:, y : y + self.size, x : x + self.size]

    @staticmethod
    def _shape(path: Path) -> tuple[int, int]:
        """The height and width once it is upright, without decoding it."""
        try:
            with Image.open(path) as image:
                on_its_side = image.getexif().get(_EXIF_ORIENTATION, 1) > 4
                width, height = image.size
                if on_its_side:
                    return width, height
                return height, width
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise st.UsageError(f"Can't read the image {path}: {error}. Mend or remove it.") from None


def _photographs(folder: str | None) -> list[Path]:
    if folder:
        return image_files(folder)
    return sorted(_sklearn_folder().glob("images/*.jpg"))


def read_idx(path: Path) -> torch.Tensor:
    """An IDX file of bytes, as MNIST's are, gzipped or not."""
    try:
        raw = path.read_bytes()
        if raw.startswith(b"\x1f\x8b"):
            raw = gzip.decompress(raw)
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
        return dict(_digit_sets()), list("0123456789")
    root = Path(folder).expanduser()
    idx_sets = _idx_sets(root)
    if idx_sets:
        highest_label = max(int(dataset.tensors[1].max()) for dataset in idx_sets.values())
        return dict(idx_sets), [str(number) for number in range(highest_label + 1)]
    folder_sets = _folder_sets(root, size)
    return dict(folder_sets), folder_sets["train"].classes


def _digit_sets() -> dict[str, TensorDataset]:
    images, labels = digits().tensors
    held_out = torch.arange(len(labels)) % 10 == 9
    return {
        "train": TensorDataset(images[~held_out], labels[~held_out]),
        "val": TensorDataset(images[held_out], labels[held_out]),
    }


def _folder_sets(root: Path, size: int) -> dict[str, Labelled]:
    """`root` holds class folders, or train/, val/ and test/ with class folders in each."""
    folders = [path for path in sorted(root.glob("*")) if path.is_dir() and not _hidden(Path(path.name))]
    splits = {_SETS[path.name.lower()]: path for path in folders if path.name.lower() in _SETS}
    # A class may be called "train" too, but it holds images, where a set holds folders.
    if "train" not in splits or not any(path.is_dir() for path in splits["train"].iterdir()):
        return {"train": Labelled(root, size)}
    for other in set(folders) - set(splits.values()):
        log.warning("%s is left out: the sets are called train, val and test.", other)
    sets = {"train": Labelled(splits.pop("train"), size)}
    for name, path in splits.items():
        sets[name] = Labelled(path, size, sets["train"].classes)
    return sets


def _idx_sets(root: Path) -> dict[str, TensorDataset]:
    sets = {}
    for name, marks in (("train", ["train"]), ("test", ["t10k", "test"])):
        image_paths = _idx_files(root, marks, "images")
        label_paths = _idx_files(root, marks, "labels")
        found = image_paths + label_paths
        if not found:
            continue
        if not image_paths or not label_paths:
            raise st.UsageError(f"{root} holds {found[0].name}, but not both the images and the labels.")
        images = read_idx(image_paths[0])
        labels = read_idx(label_paths[0])
        if images.ndim != 3 or labels.shape != images.shape[:1] or not len(labels):
            raise st.UsageError(
                f"{image_paths[0]} holds {list(images.shape)}, and its labels are {list(labels.shape)}."
            )
        sets[name] = TensorDataset(images[:, None] / 255, labels.long())
    if sets and "train" not in sets:
        raise st.UsageError(f"{root} holds IDX files for testing, but no train-images.")
    return sets


def _idx_files(root: Path, marks: list[str], kind: str) -> list[Path]:
    """Files with names such as t10k-images-idx3-ubyte.gz, where "t10k" is a mark and "images" the kind."""
    paths: list[Path] = []
    for mark in marks:
        paths += root.glob(f"*{mark}[-_]{kind}*idx*")
    return sorted(path for path in paths if path.is_file() and not path.name.startswith("."))


def digits() -> TensorDataset:
    """scikit-learn's 8x8 digits, from 0 to 1, with their labels."""
    _sklearn_folder()  # says what to install
    from sklearn.datasets import load_digits

    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 16
    return TensorDataset(images, torch.tensor(data.target).long())


def _sklearn_folder() -> Path:
    try:
        from sklearn import datasets
    except ImportError:
        raise st.UsageError(
            "This recipe's sample data needs the `recipes` extra, or: pip install scikit-learn"
        ) from None
    return Path(datasets.__file__).parent
