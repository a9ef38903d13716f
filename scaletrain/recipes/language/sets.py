"""Opens what `task_args.data` names: one corpus, or a mixture of several."""

import json
import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import scaletrain as st
from scaletrain.recipes.corpus import Corpus, open_corpus
from scaletrain.recipes.texts import Document

log = logging.getLogger("scaletrain")

Files = str | list[str] | dict[str, str | list[str]]  # a dict names the sources of a mixture


class MixedCorpora(st.Mixture):
    """A mixture that knows its examples' lengths, as a corpus does."""

    def length(self, index: int) -> int:
        name, place = self.locate(index)
        return self.sources[name].length(place)


class Corpora:
    """Opens a task's corpora, and notes whether any of them holds chats."""

    def __init__(self, tokenizer: Any, max_length: int, cache_dir: str | None, loss_by_source: bool | None) -> None:
        self.has_chats = False
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._cache_dir = cache_dir
        self._training_files: set[Path] = set()
        self._loss_by_source = loss_by_source

    def open(
        self, files: Files | None, weights: dict[str, float] | None = None, split: str = "train"
    ) -> Corpus | MixedCorpora:
        if not isinstance(files, dict):
            if weights is not None:
                raise st.UsageError(
                    'task_args.mixture weighs sources by name. Name them in task_args.data, as in {"web": "web.jsonl", '
                    '"code": "code/*.parquet"}.'
                )
            return self._corpus(files, split)
        if weights is not None:  # a mistake in the weights shouldn't wait for hours of tokenizing
            st.Mixture({name: [None] for name in files}, weights=weights)
        corpora = {name: self._corpus(source, split) for name, source in files.items()}
        return MixedCorpora(corpora, weights, loss_by_source=self._loss_by_source)

    def of_documents(self, documents: Iterable[Document]) -> Corpus:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "documents.jsonl")
            rows = (json.dumps({"prompt": prompt, "completion": text}) for prompt, text in documents)
            file.write_text("\n".join(rows))
            return self._corpus(str(file), "train")

    def _corpus(self, files: str | list[str] | None, split: str) -> Corpus:
        corpus = open_corpus(files, self._tokenizer, self._max_length, self._cache_dir, split=split)
        self.has_chats |= corpus.is_chat
        self._note_files(corpus.files, split)
        return corpus

    def _note_files(self, files: list[Path], split: str) -> None:
        paths = {file.resolve() for file in files}
        if split == "train":
            self._training_files |= paths
        elif paths & self._training_files:
            log.warning(
                "task_args.validation_data includes %s, which is trained on. For a share, set validation_split.",
                min(paths & self._training_files),
            )
