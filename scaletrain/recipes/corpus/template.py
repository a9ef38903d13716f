"""Renders a chat with the tokenizer's template, and finds the assistant's turns in the text.

The chat is rendered twice: as it is, and with a placeholder for each of the assistant's turns. The second shows all
the text around the turns, and what lies between those pieces in the first is a turn. So no message can pass for a
header, and it doesn't matter if the template trims a turn, moves the system prompt or drops earlier reasoning.
"""

import json
import re
from datetime import date
from functools import cache
from typing import Any

import scaletrain as st
from scaletrain.recipes.corpus.records import Chat, Message, shared_length

Span = tuple[int, int]

FIX = 'Set task_args.chat_template to "chatml", a .jinja file, or a model that has a suitable template.'
_MARK = "Zq7placeholder7qZ"
_DATE = date(2024, 7, 26)  # Llama 3's own default
_PRINTS_DATE = re.compile(r"""strftime_now\(\s*["']([^"']*)["']\s*\)""")


class ChatTemplate:
    """A tokenizer's template, and what a short trial chat shows of how it opens and closes the assistant's turns."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known_roles = {"assistant"}
        added = {str(token) for token in tokenizer.added_tokens_decoder.values()} | set(tokenizer.all_special_tokens)
        names = sorted(filter(str.strip, added), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, names)) or "(?!)")

        trial = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user", "assistant")]
        where = "task_args.chat_template"
        pieces = self._render(trial, None, where).split(_MARK)
        if len(pieces) != 5:
            raise st.UsageError(f"The chat template doesn't show each message of a plain chat once. {FIX}")
        _, opening, closing, last_opening, last_closing = pieces
        unprompted = self._render(trial[:1], None, where).rpartition(_MARK)[2]
        prompted = self._render(trial[:1], None, where, add_generation_prompt=True).rpartition(_MARK)[2]

        shared = self._shared_start(opening, last_opening, prompted)
        self._header = shared[len(self._shared_start(shared, unprompted)) :]
        self._forced = prompted[len(shared) :]  # such as "<think>", which the model is given and never writes
        self._space = ""
        if opening[len(shared) :].isspace():
            self._space = opening[len(shared) :]  # after "[/INST]", it is the first thing that the model writes
        self._last_end = self._end_of_turn(last_closing, opening)
        self._after_last = last_closing[len(self._last_end) :]
        self._prompts = not opening[len(shared) :].strip() or bool(self._header)  # it heeds add_generation_prompt
        self._end = self._earlier_end(closing, opening)

    def end_of_turn_ids(self) -> list[int]:
        """The token with which the model ends its answer, if the template has one."""
        return self._tokenizer.convert_tokens_to_ids(self._special.findall(self._last_end)[-1:])

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The chat's text, and the ranges of its characters that are trained on."""
        if not chat.messages:
            return "", []
        text = self._render(chat.messages, chat.tools, chat.where)
        if not chat.trained:
            return text, []
        self._require_roles(chat)
        turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        try:
            found = self._spans(text, self._surroundings(chat, text, turns), chat)
        except st.UsageError:  # some templates render a tool's result only after the call itself
            found = [self._span_by_prefix(chat, text, index) for index in turns]
        spans = dict(zip(turns, found, strict=True))
        for index, (start, end) in spans.items():
            for call in chat.messages[index].get("tool_calls", []):
                if call["function"]["name"] not in text[start:end]:
                    raise st.UsageError(f"{chat.where}: the chat template leaves out tool calls. {FIX}")
        return text, [spans[index] for index in chat.trained]

    def _render(self, messages: list[Message], tools: list[Any] | None, where: str, **options: bool) -> str:
        try:
            source = _with_fixed_date(self._tokenizer.get_chat_template(None, tools))
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=source, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise st.UsageError(f"{where}: the chat template fails: {str(error).rstrip('.')}. {FIX}") from None

    def _shared_start(self, *texts: str) -> str:
        """It never ends inside a special token."""
        shared = texts[0][: min(shared_length(texts[0], text) for text in texts)]
        for text in texts:
            for token in self._special.finditer(text):
                if token.start() < len(shared) < token.end():
                    shared = shared[: token.start()]
        return shared

    def _end_of_turn(self, closing: str, after_user: str) -> str:
        """The start of `closing`, through the token that ends any turn or the text, or else its first special one."""
        tokens = list(self._special.finditer(closing))
        if not tokens:
            return closing.rstrip()
        enders = [self._tokenizer.eos_token, *self._special.findall(after_user)[:1]]
        ending = [token for token in tokens if token[0] in enders] or tokens
        return closing[: ending[0].end()]

    def _earlier_end(self, closing: str, after_user: str) -> str:
        """A template may end the chat's last turn in another way than those before it."""
        if closing.startswith(self._last_end):
            return self._last_end
        token = self._special.match(closing)
        if token and after_user.startswith(token[0]):
            return token[0]
        return self._shared_start(closing, self._last_end).rstrip()

    def _require_roles(self, chat: Chat) -> None:
        """Many templates skip a role that they don't know, without a word."""
        for role in sorted({message["role"] for message in chat.messages} - self._known_roles):
            marked = []
            for message in chat.messages:
                if message["role"] == role:
                    message = {**message, "content": _MARK}
                marked.append(message)
            if _MARK not in self._render(marked, chat.tools, chat.where):
                raise st.UsageError(f"{chat.where}: the chat template leaves out the role {role!r}. {FIX}")
            self._known_roles.add(role)

    def _surroundings(self, chat: Chat, text: str, turns: list[int]) -> list[str]:
        """The text before the first of the assistant's turns, between them, and after the last."""
        mark = _MARK
        while mark in text:
            mark = f"Z{mark}Z"
        messages = list(chat.messages)
        for index in turns:
            messages[index] = {"role": "assistant", "content": mark}
        pieces = self._render(messages, chat.tools, chat.where).split(mark)
        if len(pieces) != len(turns) + 1:
            raise _not_found(chat)
        for number in range(len(turns)):
            pieces[number] = self._through_header(pieces[number], chat)
            pieces[number + 1] = self._after_end(pieces[number + 1], chat)
        return pieces

    def _through_header(self, piece: str, chat: Chat) -> str:
        if not self._header:
            return piece.removesuffix(self._space)
        before, header, _ = piece.rpartition(self._header)
        if not header:
            raise _not_found(chat)
        return before + header

    def _after_end(self, piece: str, chat: Chat) -> str:
        for end in sorted([self._end, self._last_end], key=len, reverse=True):
            if piece.startswith(end):
                return piece[len(end) :]
        raise _not_found(chat)

    def _spans(self, text: str, pieces: list[str], chat: Chat) -> list[Span]:
        """Where `pieces` fit into `text` in just one way, the ranges between them."""
        first, *middle, last = pieces
        stop = len(text) - len(last)
        if not text.startswith(first) or not text.endswith(last) or stop < len(first):
            raise _not_found(chat)
        starts = [len(first)]
        ends = []
        for piece in middle:
            ends.append(self._next_piece(text, piece, starts[-1], stop, chat))
            starts.append(ends[-1] + len(piece))
        ends.append(stop)
        spans = []
        for start, end in zip(starts, ends, strict=True):
            if text.startswith(self._forced, start, end):
                start += len(self._forced)
            spans.append((start, end))
        for piece, place, later in zip(middle, ends, ends[1:], strict=False):
            if text.rfind(piece, place, later) != place:
                raise _not_found(chat)
        return spans

    def _span_by_prefix(self, chat: Chat, text: str, index: int) -> Span:
        """This works where the chat up to the turn, and the chat through it, are both rendered as in the whole."""
        if not index:
            raise _not_found(chat)
        prompt = self._render(chat.messages[:index], chat.tools, chat.where, add_generation_prompt=True)
        through = self._render(chat.messages[: index + 1], chat.tools, chat.where).removesuffix(self._after_last)
        if not self._prompts or not through.startswith(prompt) or not text.startswith(through):
            raise _not_found(chat)
        return len(prompt), len(through)

    def _next_piece(self, text: str, piece: str, start: int, stop: int, chat: Chat) -> int:
        place = text.find(piece, start, stop)
        if place < 0:
            raise _not_found(chat)
        return place


@cache
def _with_fixed_date(source: str) -> str:
    """A run's examples must not depend on the day on which a node has tokenized them."""
    return _PRINTS_DATE.sub(lambda call: json.dumps(_DATE.strftime(call[1])), source)


def _not_found(chat: Chat) -> st.UsageError:
    return st.UsageError(
        f"{chat.where}: can't tell where the assistant's turns begin and end in what the chat template makes of this "
        f"row. Remove the row, or use another template. {FIX}"
    )
