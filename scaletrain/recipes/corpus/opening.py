"""Opens data as a dataset. The first start tokenizes it into the cache, and every start reports its counts."""

import logging
import os
import sys
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

import scaletrain as st
from scaletrain.recipes.corpus.cache import Cache, Facts, key_of, stamp
from scaletrain.recipes.corpus.encoding import Encoder
from scaletrain.recipes.corpus.examples import CachedTokens, Corpus, Pairs
from scaletrain.recipes.corpus.records import Record, default_documents, default_pairs, read_pairs, read_records
from scaletrain.recipes.corpus.sources import Data, find_files, format_of
from scaletrain.recipes.corpus.storage import ROW, MappedArray, write_examples, write_tokens
from scaletrain.recipes.corpus.template import FIX
from scaletrain.recipes.corpus.token_files import TokenFiles
from scaletrain.recipes.corpus.tokenizer import end_of_turn_ids, tokenizer_digest

log = logging.getLogger("scaletrain")

_FORMAT = 3  # raise it with any change to the cache's files, or to the tokens that a row gives
_QUIET_SECONDS = 30  # between the progress lines of a log file
_PROBLEMS = {
    "hidden_chat": 'hold a chat, but are read as text. For the chat, remove "text", or "prompt" and "completion".',
    "control_token": "spell out a special token in a message. The model gets that token there, and not its letters.",
}


def open_corpus(
    data: Data | None, tokenizer: Any, max_length: int, cache_dir: str | None = None, *, split: str = "train"
) -> Corpus:
    """The text, chats or token files in `data`, by default Python's reference text. A folder gives its `split`."""
    files = _files(data, split, max_length)
    name = _name(data)
    if not any(format_of(file) == "tokens" for file in files):
        return Corpus(files, *_tokenized(name, files, tokenizer, max_length, Cache(cache_dir), paired=False))
    if not all(format_of(file) == "tokens" for file in files):
        raise st.UsageError(f"{name} has both token files and text. Name one kind, or make them a mixture's sources.")
    try:
        source = TokenFiles(files, _vocabulary(tokenizer), max_length)
    except OSError as error:
        raise st.UsageError(f"Can't read {error.filename or name}: {error.strerror}.") from None
    if not len(source):
        raise st.UsageError(f"{name} holds fewer than two tokens.")
    log.info("%s", f"{name}: {len(source):,} examples from {source.tokens:,} tokens.")
    return Corpus(files, source, tokenizer, is_chat=False)


def open_pairs(
    data: Data | None, tokenizer: Any, max_length: int, cache_dir: str | None = None, *, split: str = "train"
) -> Pairs:
    """The "chosen" and "rejected" rows in `data`, by default pairs that are made from Python's reference text."""
    files = _files(data, split, max_length)
    return Pairs(files, *_tokenized(_name(data), files, tokenizer, max_length, Cache(cache_dir), paired=True))


def _files(data: Data | None, split: str, max_length: int) -> list[Path]:
    if max_length < 2:
        raise st.UsageError("task_args.max_length must be 2 or more.")
    if data is None:
        return []
    files = find_files(data, split)
    for file in files:
        if not os.path.isfile(file):
            raise st.UsageError(f"{file} is missing or is no regular file. Every rank must be able to read it again.")
    return files


def _name(data: Data | None) -> str:
    if data is None:
        return "Python's reference text"
    if isinstance(data, str) or not isinstance(data, Sequence):
        return str(data)
    if len(data) > 2:
        return f"{data[0]} and {len(data) - 1} more"
    return " and ".join(map(str, data))


def _vocabulary(tokenizer: Any) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def _tokenized(
    name: str, files: list[Path], tokenizer: Any, max_length: int, cache: Cache, paired: bool
) -> tuple[CachedTokens, Any, bool]:
    """Tokens and examples are entries of their own, so another max_length tokenizes nothing."""
    cache.remove_leftovers()
    stamps = {file: stamp(file) for file in files}
    content: list[Any] = [[format_of(file), cache.digest(file)] for file in files] or _defaults(paired)
    key = key_of(_FORMAT, paired, content, tokenizer_digest(tokenizer))
    tokens, facts = cache.entry(f"tokens-{key}", partial(_tokenize, name, stamps, files, tokenizer, paired))

    def cut(folder: Path) -> Facts:
        return write_examples(folder, MappedArray(tokens / "rows", ROW), max_length, paired)

    examples, counts = cache.entry(f"examples-{key}-{max_length}", cut)
    if not counts:
        raise st.UsageError(f"{name} holds no text.")
    source = CachedTokens(tokens, facts["dtype"], examples)
    _report(name, len(source) // (1 + paired), counts, max_length)
    if counts["chats"] and not end_of_turn_ids(tokenizer):
        log.warning("The chat template ends turns with no special token, so the model can't learn to stop. %s", FIX)
    for problem, rows in facts["problems"].items():
        if rows:
            log.warning("%s: %d row(s) %s", name, rows, _PROBLEMS[problem])
    return source, tokenizer, counts["chats"] > 0


def _defaults(paired: bool) -> list[Any]:
    if paired:
        return default_pairs()
    return default_documents()


def _tokenize(
    name: str, stamps: dict[Path, list[int]], files: list[Path], tokenizer: Any, paired: bool, folder: Path
) -> Facts:
    dtype = "<u4"
    if _vocabulary(tokenizer) <= 2**16:
        dtype = "<u2"
    encoder = Encoder(tokenizer)
    with closing(_records(name, files, paired)) as records:  # so that the bar ends before an error is shown
        write_tokens(folder, encoder.encode(records), dtype)
    for file in files:
        if stamp(file) != stamps[file]:
            raise st.UsageError(f"{file} has changed while it was read. Start again once it is complete.")
    problems = {"hidden_chat": encoder.hidden_chats, "control_token": encoder.chats_with_control_tokens}
    return {"data": name, "dtype": dtype, "problems": problems}


def _records(name: str, files: list[Path], paired: bool) -> Generator[Record, None, None]:
    if not files:
        yield from _defaults(paired)
        return
    read = read_records
    if paired:
        read = read_pairs
    sizes = [file.stat().st_size for file in files]
    interval = 0.1
    if not sys.stderr.isatty():
        interval = _QUIET_SECONDS
    style: dict[str, Any] = {"unit": "B", "unit_scale": True, "mininterval": interval, "maxinterval": _QUIET_SECONDS}
    with tqdm(desc=f"Tokenizing {name}", total=sum(sizes), **style) as bar:
        for file, size in zip(files, sizes, strict=True):
            advance = partial(_advance, bar, bar.n)
            yield from read(file, advance)
            advance(size)


def _advance(bar: tqdm, earlier: float, done: int) -> None:
    bar.update(earlier + done - bar.n)
    st.report_progress()


def _report(name: str, examples: int, counts: Facts, max_length: int) -> None:
    losses = (
        f"{counts['cut']:,} row(s) are longer than max_length, {max_length} tokens, and are cut short. "
        f"{counts['untrained']:,} have nothing to train on"
    )
    if counts["left_out"]:
        losses += f", and {counts['left_out']:,} of those are left out"
    if not examples:
        raise st.UsageError(f"{name} gives no example. {losses}. Check the rows' answers, or raise max_length.")
    sizes = f"{examples:,} examples of {counts['tokens']:,} tokens in all, from {counts['rows']:,} rows"
    if counts["cut"] or counts["untrained"]:
        log.info("%s: %s.", name, sizes)
        log.warning("%s: %s.", name, losses)
    else:
        log.info("%s: %s. 0 are cut short, and 0 have nothing to train on.", name, sizes)
