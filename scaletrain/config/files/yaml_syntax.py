"""Where text is not valid YAML: the line, the library's reason, and the usual fix."""

import re

from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scanner import Scanner

from scaletrain.errors import UsageError

# By a part of the library's reason.
_FIXES = {
    "alias": 'Text that starts with * needs quotes, as in "*.bias", and an alias needs an &anchor above it.',
    "escape": "In double quotes a backslash starts an escape. Use single quotes.",
    "quoted scalar": "Close the quotes.",
    "cannot start any token": "Put the text in quotes.",
    "mapping values": "Check the indentation and the space after each colon, and quote text that holds ': '.",
    "expected ':'": "Write 'key: value', with a space after the colon.",
    "<block end>": "Check the indentation, and that quotes enclose the whole value.",
}
# Such as a web page's no-break space, in the indentation or after a key.
_FALSE_SPACE = re.compile(r" *(?:- +)?(?:[\w-]+:)?([^\S \t])")


class TabScanner(Scanner):
    """Takes a tab for white space anywhere but in the indentation, as YAML does. The library's own refuses it."""

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.reader.peek() == "\t":
            length = 1
            while self.reader.peek(length) in " \t":
                length += 1
            if self._in_indentation() and self.reader.peek(length) not in "#\n\0":
                return
            self.reader.forward(length)
            super().scan_to_next_token()

    def _in_indentation(self) -> bool:
        position = self.reader.pointer
        return not self.reader.buffer[position - self.reader.column : position].strip()


def false_space(character: str) -> str:
    return f"YAML takes the special space {character!a} for text. Use plain spaces."


def syntax_error(error: MarkedYAMLError | ReaderError, text: str, source: str) -> UsageError:
    """The library's `error` about `text`, as a message."""
    if isinstance(error, ReaderError):
        line = text.count("\n", 0, error.position) + 1
        return UsageError(f"{source}, line {line}: YAML doesn't allow the character {text[error.position]!a}.")

    mark = error.problem_mark
    reason = error.problem
    if "expected ':'" in reason:  # the library notices that only on a later line
        mark = error.context_mark
    elif re.search("flow (sequence|mapping)|quoted scalar", error.context or ""):
        reason += f", {error.context} that starts on line {error.context_mark.line + 1}"

    lines_so_far = text.split("\n")[: mark.line + 1]
    for number, content in enumerate(lines_so_far, start=1):
        if content.startswith("```"):
            return UsageError(f"{source}, line {number}: not valid YAML: this is Markdown's code fence. Remove it.")
        space = _FALSE_SPACE.match(content)
        if space:
            return UsageError(f"{source}, line {number}: {false_space(space[1])}")
    if "'\\t'" in reason:
        return UsageError(f"{source}, line {mark.line + 1}: not valid YAML: found a tab. Use spaces.")
    fix = next((fix for part, fix in _FIXES.items() if part in f"{reason} {error.context}"), "")
    return UsageError(f"{source}, line {mark.line + 1}: not valid YAML: {reason:.200}. {fix}".rstrip())
