"""Turns records into tokens, a batch at a time. A fast tokenizer spreads each batch over the machine's cores."""

import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from enum import IntEnum
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

import scaletrain as st
from scaletrain.recipes.corpus.records import Chat, Document, Record, shared_length
from scaletrain.recipes.corpus.template import FIX, ChatTemplate, Span

_BATCH = 2**18  # characters; a tokenizer takes some hundred bytes for each
_ROW_COST = 32  # what an empty row counts as
_PIECE = 2**14
_UNBROKEN = 2**17
_CONTEXT = 256
_WORD_END = re.compile(r"(?<=\S)\s")
_THREADS = 2  # one converts a batch's results while the other waits for the tokenizer


class Kind(IntEnum):
    """What becomes of a row that is longer than max_length, or has nothing to train on."""

    TEXT = 0  # goes on in further examples
    COMPLETION = 1  # is cut short, and keeps its place
    CHAT = 2  # is cut short, or left out


class Encoded(NamedTuple):
    """A batch's tokens end to end. Each row has its end, its first token that can be trained on, and its kind."""

    tokens: np.ndarray
    trained: np.ndarray
    rows: list[tuple[int, int, int]]


class _Piece(NamedTuple):
    """A part of a long text. The tokenizer sees it after its `context`, which the part before has ended with."""

    context: str
    text: str
    is_last: bool


class _Rendered(NamedTuple):
    text: str
    spans: list[Span]


_Item = Document | _Piece | _Rendered


class Encoder:
    """Tokenizes records in their order, in bounded memory."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._template: ChatTemplate | None = None
        self._start = self._call([""])["input_ids"][0]  # the call also turns the backend's truncation and padding off
        self._backend = _plain_backend(tokenizer)
        self._end = []
        if tokenizer.eos_token_id is not None:
            self._end = [tokenizer.eos_token_id]
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self.hidden_chats = 0
        self.chats_with_control_tokens = 0

    def encode(self, records: Iterable[Record]) -> Iterator[Encoded]:
        with ThreadPoolExecutor(_THREADS, "scaletrain-tokenizer") as pool:
            waiting: deque[Future[Encoded]] = deque()
            for batch in _batches(self._items(records)):
                waiting.append(pool.submit(self._encode, batch))
                if len(waiting) > _THREADS:
                    yield waiting.popleft().result()
            for future in waiting:
                yield future.result()

    def _items(self, records: Iterable[Record]) -> Iterator[_Item]:
        context = ""
        rest = ""
        for record in records:
            if isinstance(record, Chat):
                yield self._render(record)
                continue
            self.hidden_chats += record.hides_chat
            if record.prompt or not (rest or record.unfinished or len(record.text) > 2 * _PIECE):
                yield record
                continue
            text = rest + record.text
            start = 0
            while len(text) - start > 2 * _PIECE:
                cut = self._cut(text, start + _PIECE)
                if cut is None:
                    break
                yield _Piece(context, text[start:cut], is_last=False)
                context = text[cut - _CONTEXT : cut]
                start = cut
            rest = text[start:]
            if not record.unfinished:
                yield _Piece(context, rest, is_last=True)
                context = rest = ""

    def _cut(self, text: str, first: int) -> int | None:
        """A place from `first` on where a token ends. It is before a space, unless none comes for very long."""
        for space in _WORD_END.finditer(text, first, min(first + _UNBROKEN, len(text) - _CONTEXT)):
            if self._ends_token(text, space.start()):
                return space.start()
        if len(text) < first + _UNBROKEN:
            return None
        for place in range(first, first + _CONTEXT):
            if self._ends_token(text, place):
                return place
        raise st.UsageError(f"A long text can't be cut between tokens near {text[first : first + 40]!r}. Break it up.")

    def _ends_token(self, text: str, place: int) -> bool:
        context = text[place - _CONTEXT : place]
        before, across = self._ids([context, context + text[place : place + _CONTEXT]])
        return across[: len(before)] == before

    def _render(self, chat: Chat) -> _Rendered:
        if self._template is None:
            if not self._tokenizer.chat_template:
                raise st.UsageError(f"{chat.where} is a chat, but the tokenizer has no chat template. {FIX}")
            self._template = ChatTemplate(self._tokenizer)
        self.chats_with_control_tokens += any(self._control.search(message["content"]) for message in chat.messages)
        return _Rendered(*self._template.render(chat))

    def _ids(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        if not texts:
            return []
        if self._backend is None:
            return self._call(texts, add_special_tokens=add_special_tokens)["input_ids"]
        return [
            encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        ]

    def _call(self, texts: list[str], **options: bool) -> Any:
        return self._tokenizer(
            texts, return_attention_mask=False, return_token_type_ids=False, verbose=False, **options
        )

    def _encode(self, batch: list[_Item]) -> Encoded:
        documents = [item for item in batch if isinstance(item, Document)]
        prompts = iter(self._ids([item.prompt for item in documents if item.prompt], add_special_tokens=True))
        texts = iter(self._ids([item.text for item in documents]))
        pieces = iter(self._piece_ids([item for item in batch if isinstance(item, _Piece)]))
        chats = iter(self._chat_ids([item for item in batch if isinstance(item, _Rendered)]))
        tokens: list[int] = []
        spans: list[Span] = []
        rows = []
        for item in batch:
            start = len(tokens)
            if isinstance(item, _Rendered):
                ids, turns = next(chats)
                tokens += ids
                spans += [(start + first, start + end) for first, end in turns]
                firsts = [max(first, 1) for first, end in turns if end > max(first, 1)]
                rows.append((len(tokens), min(firsts, default=len(ids)), Kind.CHAT.value))
            elif isinstance(item, _Piece):
                if not item.context:
                    tokens += self._start
                first = len(tokens)
                tokens += next(pieces)
                if item.is_last:
                    tokens += self._end
                    rows.append((len(tokens), max(len(self._start), 1), Kind.TEXT.value))
                spans.append((first, len(tokens)))
            else:
                kind = Kind.TEXT
                prompt = self._start
                if item.prompt:
                    kind = Kind.COMPLETION
                    prompt = next(prompts)
                tokens += prompt + next(texts) + self._end
                spans.append((start + len(prompt), len(tokens)))
                rows.append((len(tokens), max(len(prompt), 1), kind.value))
        trained = np.zeros(len(tokens), bool)
        for first, end in spans:
            trained[first:end] = True
        return Encoded(np.array(tokens, np.uint32), trained, rows)

    def _piece_ids(self, pieces: list[_Piece]) -> list[list[int]]:
        contexts = self._ids([piece.context for piece in pieces])
        wholes = self._ids([piece.context + piece.text for piece in pieces])
        return [whole[len(context) :] for context, whole in zip(contexts, wholes, strict=True)]

    def _chat_ids(self, chats: list[_Rendered]) -> list[tuple[list[int], list[Span]]]:
        """A token is trained on if any of its characters is. The template has written the special tokens already."""
        if not chats:
            return []
        texts = [chat.text for chat in chats]
        if not self._tokenizer.is_fast:
            pairs = zip(chats, self._ids(texts), strict=True)
            return [(ids, [self._by_prefix(chat.text, ids, span) for span in chat.spans]) for chat, ids in pairs]
        encoded = self._call(texts, add_special_tokens=False, return_offsets_mapping=True)
        results = []
        for chat, ids, offsets in zip(chats, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            turns = []
            for start, end in chat.spans:
                first = bisect_right(offsets, start, key=itemgetter(1))
                turns.append((first, bisect_left(offsets, end, key=itemgetter(0))))
            results.append((ids, turns))
        return results

    def _by_prefix(self, text: str, ids: list[int], span: Span) -> Span:
        """For a slow tokenizer, which doesn't say where its tokens are."""
        before, through = self._ids([text[: span[0]], text[: span[1]]])
        end = shared_length(through, ids)
        if end < len(through):  # its last characters have merged with the next ones
            end += 1
        return shared_length(before, ids), min(end, len(ids))


def _plain_backend(tokenizer: Any) -> Any:
    """The Rust tokenizer, if the class adds nothing to it. Asked directly, it skips the offsets and is much quicker."""
    from transformers import PreTrainedTokenizerFast

    for method in ("__call__", "_encode_plus", "_batch_encode_plus"):
        if getattr(type(tokenizer), method, None) is not getattr(PreTrainedTokenizerFast, method, None):
            return None
    return tokenizer.backend_tokenizer


def _batches(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(item.text) + _ROW_COST
        if isinstance(item, Document):
            size += len(item.prompt)
        if size >= _BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
