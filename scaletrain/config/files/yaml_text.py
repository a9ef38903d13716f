"""Parses YAML 1.2 into the values that JSON has, since a run stores its config as JSON.

ruamel.yaml parses the text into nodes. They become values here, which keeps their lines and builds no other object.
"""

import math
import re
import warnings
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver

from scaletrain.config.files.document import MAX_BYTES, MAX_DEPTH, Document, KeyPath, duplicate_key
from scaletrain.config.files.yaml_syntax import TabScanner, false_space, syntax_error
from scaletrain.errors import UsageError

_STANDARD = "tag:yaml.org,2002:"
_TEXT_TAGS = ("str", "timestamp", "value", "merge")  # all but the first are left over from YAML 1.1
_SCALAR_TAGS = (*_TEXT_TAGS, "int", "float", "bool", "null")
_VERSION = re.compile(r"^%YAML[ \t]+(\S*)", re.MULTILINE)
_GROUPED_DIGITS = re.compile(r"[-+]?\d{1,3}(_\d{3})+(\.\d*)?")
_BYTES_PER_VALUE = 10  # about what a stored config spends on indentation and punctuation


def parse_yaml(text: str, source: str) -> Document:
    """The mapping that `text` holds. Errors call the text `source`."""
    directive = _VERSION.search(text)
    if directive and directive[1] not in ("1.1", "1.2"):
        raise UsageError(f"{source}: a config is YAML 1.2. Remove the line {directive[0]!r}.")
    root = _compose(_VERSION.sub("%YAML 1.2", text), source)
    builder = _Builder(source, declares_1_1=bool(directive and directive[1] == "1.1"))
    if not isinstance(root, MappingNode):
        raise builder.error(root, "a config holds keys and values at the top, such as 'steps: 100'.")
    return Document(builder.build(root, ()), source, builder.lines)


def _compose(text: str, source: str) -> Node:
    """The one document in `text`."""
    yaml = YAML(typ="safe", pure=True)  # the parser in C knows only YAML 1.1
    yaml.Scanner = TabScanner
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ReusedAnchorWarning)  # YAML allows it
            documents = [node for node in yaml.compose_all(text) if node.value != ""]  # a stray --- starts none
    except (MarkedYAMLError, ReaderError) as error:
        raise syntax_error(error, text, source) from None
    except RecursionError:
        raise UsageError(f"{source}: nested deeper than {MAX_DEPTH} levels.") from None
    except (ValueError, OverflowError) as error:  # such as an escape for a character that doesn't exist
        raise UsageError(f"{source}: not valid YAML: {error}.") from None
    if not documents:
        raise UsageError(f"{source} is empty. A config holds keys and values, such as 'steps: 100'.")
    if len(documents) > 1:
        raise UsageError(
            f"{source}, line {_line(documents[1])}: a second document starts here. Remove the '---', or keep each "
            "in a file of its own: several files are merged."
        )
    return documents[0]


class _Builder:
    """Turns nodes into values. Each use of an alias gets a copy of its own."""

    def __init__(self, source: str, declares_1_1: bool) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._source = source
        self._declares_1_1 = declares_1_1
        self._constructor = YAML(typ="safe", pure=True).constructor
        self._parents: list[Node] = []
        self._seen: set[Node] = set()
        self._repeated_bytes = 0

    def error(self, node: Node, message: str) -> UsageError:
        return UsageError(f"{self._source}, line {_line(node)}: {message}")

    def build(self, node: Node, path: KeyPath) -> Any:
        if isinstance(node, ScalarNode):
            self._visit(node)
            return self._scalar(node)
        if isinstance(node, SequenceNode):
            children = {str(index): (item, item) for index, item in enumerate(node.value)}
        else:
            children = self._entries(node)

        self._enter(node)
        values = {}
        for name, (start, child) in children.items():
            self.lines[(*path, name)] = _line(start)
            values[name] = self.build(child, (*path, name))
        self._parents.pop()
        if isinstance(node, SequenceNode):
            return list(values.values())
        return values

    def _entries(self, node: Node) -> dict[str, tuple[Node, Node]]:
        """A mapping's key and value nodes by name, with those that `<<` merges in."""
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            name = self._key(key)
            if name in own:
                raise duplicate_key(self._source, name, _line(key), _line(own[name][0]))
            if ":" in name and not key.style and value.value == "":
                raise self.error(key, f"{name!r:.80} is read as one key. Put a space after the colon.")
            own[name] = (key, value)
        if "<<" not in own or _tag(own["<<"][0]) != "merge":
            return own

        key, value = own.pop("<<")
        mappings = [value]
        if isinstance(value, SequenceNode):
            mappings = value.value
        self._enter(node)
        for mapping in reversed(mappings):  # the first wins
            if not isinstance(mapping, MappingNode):
                raise self.error(key, "'<<' merges keys in, so it takes an alias of a mapping, or a list of them.")
            self._visit(mapping)
            merged |= self._entries(mapping)
        self._parents.pop()
        return merged | own

    def _enter(self, node: Node) -> None:
        self._visit(node)
        if node in self._parents:
            raise self.error(node, f"the anchor &{node.anchor} holds an alias of itself, so it would never end.")
        self._parents.append(node)
        if len(self._parents) > MAX_DEPTH:
            raise self.error(node, f"nested deeper than {MAX_DEPTH} levels.")

    def _visit(self, node: Node) -> None:
        """Refuse a tag that JSON has no value for, and aliases that multiply a small file."""
        allowed = {ScalarNode: _SCALAR_TAGS, SequenceNode: ("seq",), MappingNode: ("map",)}[type(node)]
        if _tag(node) not in allowed:
            tag = str(node.tag).replace(_STANDARD, "!!")
            raise self.error(node, f"the tag {tag} is not read. Write a plain value, or quote text that starts with !.")
        if node in self._seen:
            self._repeated_bytes += _BYTES_PER_VALUE + len(node.value)
            if self._repeated_bytes > MAX_BYTES:
                raise self.error(node, "aliases repeat this until it is larger than 1 MB, too large for a config.")
        self._seen.add(node)

    def _key(self, node: Node) -> str:
        self._visit(node)
        if not isinstance(node, ScalarNode):
            raise self.error(node, "a key should be text, not a list or a mapping. Quote a value that starts with {{.")
        if not _is_text(node):
            raise self.error(node, f'keys are text, as in JSON. Put this one in quotes: "{node.value}".')
        if not node.style and node.value[:1].isspace():
            raise self.error(node, false_space(node.value[0]))
        return _text(node)

    def _scalar(self, node: ScalarNode) -> Any:
        text = node.value
        if not node.style:  # it has no quotes
            self._refuse_ambiguous(node)
        if _is_text(node):
            return _text(node)
        try:
            value = self._constructor.construct_object(node)
        except (ValueError, LookupError):
            raise self.error(node, f"{text!r:.80} is not a valid {_tag(node)}. Quote it if it is text.") from None
        if isinstance(value, float) and not math.isfinite(value):
            raise self.error(node, f'{text:.80} is not a finite number. Where a key takes infinity, write "inf".')
        return value

    def _refuse_ambiguous(self, node: ScalarNode) -> None:
        text = node.value
        if text == "None":
            raise self.error(node, 'None is Python\'s word. Write null, or "None" in quotes for the text.')
        if self._declares_1_1 and _differs_in_1_1(text):
            raise self.error(
                node,
                f"{text} means one thing in YAML 1.1, which this file declares, and another in the YAML 1.2 of a "
                "config. Write true, false, a plain number, or text in quotes.",
            )


def _is_text(node: Node) -> bool:
    # YAML 1.2 has no underscores in numbers, and the library takes any. 10_000 is a number, but 2026_12_30 is a name.
    if _tag(node) in ("int", "float") and "_" in node.value:
        return not _GROUPED_DIGITS.fullmatch(node.value)
    return _tag(node) in _TEXT_TAGS


def _text(node: ScalarNode) -> str:
    """JSON escapes an emoji as two halves, which the library leaves apart."""
    return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _differs_in_1_1(text: str) -> bool:
    is_octal = re.fullmatch(r"[-+]?0+[1-7][0-7]+", text)
    tags = {str(VersionedResolver(version).resolve(ScalarNode, text, (True, False))) for version in ("1.1", "1.2")}
    return bool(is_octal) or len(tags) > 1


def _tag(node: Node) -> str:
    return str(node.tag).removeprefix(_STANDARD)


def _line(node: Node) -> int:
    return node.start_mark.line + 1
