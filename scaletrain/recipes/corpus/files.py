"""Reads a file's rows, a little at a time, each with the place that an error about it should name.

The JSON loader of `datasets` wants one schema for all rows and names no line, and its text loader cuts paragraphs by
another rule, so neither is used.
"""

import codecs
import io
import json
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import scaletrain as st
from scaletrain.recipes.corpus.sources import COMPRESSIONS, format_of

log = logging.getLogger("scaletrain")

_CHUNK = 2**18  # characters
_LONG_ROW = 2**23
_TABLE_ROWS = 64
_BLANK_LINE = re.compile(r"\n\s*\n")
_BETWEEN_ITEMS = re.compile(r"\s*([,\]]?)\s*")

OnRead = Callable[[int], object]  # gets the number of the file's bytes that are done


class Row(NamedTuple):
    """A JSON value or a table's row."""

    value: Any
    where: str


class Paragraph(NamedTuple):
    """Text between blank lines. A long one comes in parts, of which all but the last are `unfinished`."""

    text: str
    unfinished: bool = False


def read_rows(file: Path, columns: Collection[str], on_read: OnRead) -> Iterator[Row | Paragraph]:
    """Of a table, only the `columns` are read."""
    kind = format_of(file)
    try:
        if kind == "text":
            yield from paragraphs(_chunks(file, on_read))
        elif kind == "json":
            yield from _json_rows(_chunks(file, on_read), file)
        elif kind == "tokens":
            raise st.UsageError(f"{file} holds tokens, and rows of text are needed here.")
        else:
            yield from _table_rows(file, columns, on_read)
    except OSError as error:
        raise st.UsageError(f"Can't read {file}: {error.strerror or error}.") from None


def paragraphs(chunks: Iterable[str]) -> Iterator[Paragraph]:
    """The text of `chunks`, cut at blank lines."""
    rest = ""
    for chunk in chunks:
        text = rest + chunk
        settled = text.rstrip()  # the white space after it may yet become a blank line
        *parts, last = _BLANK_LINE.split(settled)
        yield from _whole_paragraphs(parts)
        if len(last) > _CHUNK:
            yield Paragraph(last[:-1].lstrip("\n"), unfinished=True)
            last = last[-1]  # so that what remains is not blank
        rest = last + text[len(settled) :]
    yield from _whole_paragraphs(_BLANK_LINE.split(rest))


def _whole_paragraphs(parts: list[str]) -> list[Paragraph]:
    return [Paragraph(part.strip("\n")) for part in parts if part.strip()]


def _chunks(file: Path, on_read: OnRead) -> Iterator[str]:
    """The file's text, with every line end as "\\n"."""
    with open(file, "rb") as raw:
        stream: Any = raw
        if file.suffix.lower() in COMPRESSIONS:
            import pyarrow

            stream = io.BufferedReader(pyarrow.input_stream(raw, COMPRESSIONS[file.suffix.lower()]))
        encoding = "utf-8-sig"
        if stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")  # which keeps a bad byte's place
        line = 1
        try:
            for chunk in iter(lambda: text.read(_CHUNK), ""):
                _require_text(chunk, file, line)
                line += chunk.count("\n")
                yield chunk
                if raw.seekable():
                    on_read(raw.tell())
        except UnicodeDecodeError:
            raise st.UsageError(f"{file}, line {line} or later: not UTF-16 text. Save the file as UTF-8.") from None


def _require_text(chunk: str, file: Path, first_line: int) -> None:
    place = chunk.find("\0")
    problem = "a NUL byte. Save the file as UTF-8 text."
    try:
        chunk.encode()
    except UnicodeEncodeError as error:
        place = error.start
        problem = "not UTF-8 text. Save the file as UTF-8."
    if place >= 0:
        line = first_line + chunk.count("\n", 0, place)
        raise st.UsageError(f"{file}, line {line}: {problem}")


def _json_rows(chunks: Iterator[str], file: Path) -> Iterator[Row]:
    head = ""
    for chunk in chunks:
        head += chunk
        if head.strip():
            break
    if head.lstrip().startswith("["):
        return _JsonArray(head, chunks, file).rows()
    return _json_lines(chain([head], chunks, ["\n"]), file)


def _json_lines(chunks: Iterable[str], file: Path) -> Iterator[Row]:
    number = 1
    begun: list[str] = []
    for chunk in chunks:
        *ends, rest = chunk.split("\n")  # not splitlines, which also cuts at characters that JSON allows in a string
        for end in ends:
            line = ("".join(begun) + end).lstrip("\ufeff")  # files that were joined keep their marks
            begun = []
            if line.strip():
                where = f"{file}, line {number}"
                yield Row(_parsed(line, where), where)
            number += 1
        begun.append(rest)
        if len(begun) == _LONG_ROW // _CHUNK:
            _warn_of_long_row(f"{file}, line {number}")


def _parsed(line: str, where: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep")
        raise st.UsageError(f"{where}: not one JSON object on one line ({reason}).") from None


def _warn_of_long_row(where: str) -> None:
    log.warning("%s: a row of millions of characters, which is held in memory whole. Cut it into several.", where)


class _JsonArray:
    """Parses one item at a time, since json.load would hold the whole file several times over."""

    def __init__(self, head: str, chunks: Iterator[str], file: Path) -> None:
        self._text = head
        self._chunks = chunks
        self._file = file
        self._place = 0
        self._line = 1
        self._decoder = json.JSONDecoder()

    def rows(self) -> Iterator[Row]:
        self._move_to(self._text.index("[") + 1)
        separator = self._separator() or ","
        number = 0
        while separator == ",":
            number += 1
            where = f"{self._file}, line {self._line} (item {number})"
            yield Row(self._item(where), where)
            separator = self._separator()
        if separator != "]" or self._place < len(self._text):
            raise st.UsageError(
                f"{self._file}, line {self._line}: not one whole JSON array. Write that, or one object on each line."
            )

    def _item(self, where: str) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                may_go_on = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated string")
                line = self._line + self._text.count("\n", self._place, error.pos)
                held = len(self._text) - self._place
                if not (may_go_on and self._read_more()):
                    raise st.UsageError(f"{self._file}, line {line}: not valid JSON ({error.msg}).") from None
                if held < _LONG_ROW <= len(self._text):
                    _warn_of_long_row(where)
            except (ValueError, RecursionError):
                raise st.UsageError(f"{where}: not valid JSON (too deep).") from None
            else:
                self._move_to(end)
                return value

    def _separator(self) -> str:
        while True:
            match = _BETWEEN_ITEMS.match(self._text, self._place)
            assert match is not None
            if match.end() < len(self._text) or not self._read_more():
                self._move_to(match.end())
                return match[1]

    def _move_to(self, place: int) -> None:
        self._line += self._text.count("\n", self._place, place)
        self._place = place

    def _read_more(self) -> bool:
        chunk = next(self._chunks, "")
        if chunk:
            self._text = self._text[self._place :] + chunk
            self._place = 0
        return bool(chunk)


def _table_rows(file: Path, columns: Collection[str], on_read: OnRead) -> Iterator[Row]:
    import pyarrow
    from datasets import Features

    number = 0
    try:
        for batch in _table_batches(file, columns, on_read):
            decoded = Features.from_arrow_schema(batch.schema).decode_batch(batch.to_pydict())  # as for a Json column
            for values in zip(*decoded.values(), strict=True):
                number += 1
                yield Row(_without_nulls(dict(zip(decoded, values, strict=True))), f"{file}, row {number}")
    except (pyarrow.ArrowException, ValueError) as error:
        raise st.UsageError(f"Can't read {file} as {format_of(file).title()} after {number} row(s): {error}") from None


def _table_batches(file: Path, columns: Collection[str], on_read: OnRead) -> Iterator[Any]:
    """The loaders of `datasets` hold a Parquet row group several times over, and keep an Arrow file's pages."""
    import pyarrow.ipc
    import pyarrow.parquet

    with pyarrow.OSFile(str(file)) as raw:
        if format_of(file) == "arrow":
            stream = pyarrow.ipc.open_stream(raw)
            wanted = _wanted(stream.schema.names, columns, file)
            for batch in stream:
                for start in range(0, len(batch), _TABLE_ROWS):
                    yield batch.select(wanted).slice(start, _TABLE_ROWS)
                on_read(raw.tell())
            return
        table = pyarrow.parquet.ParquetFile(raw, buffer_size=_CHUNK, pre_buffer=False)
        wanted = _wanted(table.schema_arrow.names, columns, file)
        done = 0
        for batch in table.iter_batches(_TABLE_ROWS, columns=wanted, use_threads=False):
            yield batch
            done += len(batch)
            on_read(raw.size() * done // table.metadata.num_rows)


def _wanted(names: list[str], columns: Collection[str], file: Path) -> list[str]:
    wanted = [name for name in names if name.strip().lower() in columns]
    if not wanted:
        raise st.UsageError(f'{file} has the columns {names}. It needs one such as "text", "messages" or "prompt".')
    return wanted


def _without_nulls(value: Any) -> Any:
    """A table gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
