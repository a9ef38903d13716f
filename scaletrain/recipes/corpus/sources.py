"""Finds the files that `data` means: files, globs, folders, and a split of a Hugging Face dataset folder."""

import glob
import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import scaletrain as st

log = logging.getLogger("scaletrain")

Data = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    **dict.fromkeys([".bin", ".npy", ".u16", ".u32"], "tokens"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_WHOLE = ""  # the name of the one split of a folder that has none
_NOT_DATA = re.compile(r"(readme|license)(\..*)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(validation|valid|val|dev|test|eval)(?![a-z])", re.IGNORECASE)


def format_of(file: Path) -> str:
    """One of "json", "parquet", "arrow", "tokens" and "text", which is what a file of any other name holds."""
    return _FORMATS.get(_suffix(file), "text")


def find_files(data: Data, split: str = "train") -> list[Path]:
    """The files in the order given, and by name within a glob or a folder. A folder with splits gives `split`."""
    if isinstance(data, str | os.PathLike):
        data = [data]
    if not isinstance(data, Sequence) or not data or not all(isinstance(name, str | os.PathLike) for name in data):
        raise st.UsageError(f"The data should be a file, a glob, a folder or a list of those, not {data!r}.")
    files = []
    for name in data:
        try:
            files += _files_of(os.path.expanduser(name), split)
        except OSError as error:
            raise st.UsageError(f"Can't read {name}: {error.strerror or error}.") from None
    return files


def _suffix(file: Path) -> str:
    if file.suffix.lower() in COMPRESSIONS:
        file = file.with_suffix("")
    return file.suffix.lower()


def _files_of(name: str, split: str) -> list[Path]:
    if not name:
        raise st.UsageError("The data's name is empty. Name a file, a glob or a folder.")
    if os.path.isdir(name):
        return _folder(Path(name), split, named=False)
    if os.path.exists(name):
        return [Path(name)]
    folder, _, named_split = name.rpartition(":")
    if os.path.isdir(folder):
        return _folder(Path(folder), named_split, named=True)
    if glob.escape(name) == name:
        raise st.UsageError(f"Can't read {name}: No such file or directory.")
    files = sorted(Path(match) for match in glob.glob(name, recursive=True) if os.path.isfile(match))
    if not files:
        raise st.UsageError(f"No file matches {name}.")
    _warn_of_held_out(name, files)
    return files


def _warn_of_held_out(name: str, files: list[Path]) -> None:
    shared = os.path.commonpath(files)
    held_out = [file for file in files if _HELD_OUT.search(os.path.relpath(file, shared))]
    if 0 < len(held_out) < len(files):
        log.warning("%s includes %s, which is named like held-out data. If it is, leave it out.", name, held_out[0])


def _folder(folder: Path, split: str, named: bool) -> list[Path]:
    splits = _splits(folder)
    if not splits:
        raise st.UsageError(f"{folder} holds no data files. Their names should end in one of: {' '.join(_FORMATS)}")
    if _WHOLE in splits:
        splits = {"train": splits[_WHOLE]}
        if not named:
            split = "train"
    if split not in splits:
        raise st.UsageError(
            f"{folder} has no split {split!r}, only: {', '.join(splits)}. Name one, as in "
            f'"{folder}:{_likeliest(list(splits), split)}", or choose the files with a glob.'
        )
    files = splits[split]
    others = set(_data_files(folder)) - set(files)
    if others:
        example = os.path.relpath(min(others), folder)
        log.info("%s: reading the split %r, without %d other file(s), such as %s.", folder, split, len(others), example)
    if split == "train":
        _warn_of_held_out(str(folder), files)
    return files


def _likeliest(names: list[str], wanted: str) -> str:
    """The split to suggest: a held-out one for validation, and another for training, where there is one."""
    alike = [name for name in names if bool(_HELD_OUT.search(name)) == bool(_HELD_OUT.search(wanted))]
    return (alike or names)[0]


def _data_files(folder: Path) -> list[Path]:
    pattern = os.path.join(glob.escape(os.path.abspath(folder)), "**")
    files = sorted(Path(match) for match in glob.glob(pattern, recursive=True))
    named_as_data = [file for file in files if _suffix(file) in _FORMATS and not _NOT_DATA.fullmatch(file.name)]
    return [file for file in named_as_data if not file.is_dir()]  # Spark writes a table as a folder "name.parquet"


def _splits(folder: Path) -> dict[str, list[Path]]:
    """Each split's files, by the rules of the `datasets` library."""
    folder = Path(os.path.abspath(folder))
    try:
        if (folder / "dataset_dict.json").is_file():
            names = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            return {name: _saved_files(folder / name) for name in names}
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            return {_WHOLE: _saved_files(folder)}
        return _splits_by_name(folder)
    except Exception as error:  # of JSON, of YAML, or of the library's own checks
        raise st.UsageError(f"{folder} can't be read as a dataset folder: {error}") from error


def _saved_files(folder: Path) -> list[Path]:
    """Those that save_to_disk wrote. The folder may also hold what a later `map` has cached."""
    state = json.loads((folder / "state.json").read_bytes())
    return [folder / entry["filename"] for entry in state["_data_files"]]


def _splits_by_name(folder: Path) -> dict[str, list[Path]]:
    from datasets.data_files import get_data_patterns

    files = _data_files(folder)
    if not files:
        return {}
    base = glob.escape(str(folder))
    declared = _patterns_in_card(folder)
    patterns = declared or get_data_patterns(base)
    if patterns == {"train": ["**"]}:
        return {_WHOLE: files}
    splits = {}
    for split, split_patterns in patterns.items():
        matches: set[Path] = set()
        for pattern in split_patterns:
            matches.update(map(Path, glob.glob(os.path.join(base, pattern), recursive=True)))
        found = [file for file in files if file in matches]
        if found:
            splits[str(split)] = found
    if not declared:
        _warn_of_strays(folder, files, splits)
    return splits


def _warn_of_strays(folder: Path, files: list[Path], splits: dict[str, list[Path]]) -> None:
    """One file such as "how-to-train-a-dog.txt" makes a split, and hides all the others."""
    in_splits = {file for own in splits.values() for file in own}
    formats = set(map(format_of, in_splits))
    strays = [file for file in files if file not in in_splits and format_of(file) in formats]
    if strays:
        log.warning(
            "%s has splits by its files' names, and %d file(s) are in none and are not read, such as %s. "
            "To read them, choose the files with a glob.",
            folder,
            len(strays),
            strays[0].relative_to(folder),
        )


def _patterns_in_card(folder: Path) -> dict[str, list[str]] | None:
    """A dataset from the hub lists its splits' files at the top of its README.md."""
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCardData, metadata_load

    if not (folder / "README.md").is_file():
        return None
    card = metadata_load(folder / "README.md") or {}
    configs = MetadataConfigs.from_dataset_card_data(DatasetCardData(configs=card.get("configs")))
    if not configs:
        return None
    name = configs.get_default_config_name()
    if name is None:
        raise ValueError(f"it holds several, {', '.join(configs)}. Name the subfolder of one, or its files.")
    if "data_files" not in configs[name]:
        return None
    return sanitize_patterns(configs[name]["data_files"])
