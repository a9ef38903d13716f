"""Documents as a list in memory, for tasks that tokenize their own. `corpus` reads data of any size."""

import scaletrain as st
from scaletrain.recipes.corpus.records import Chat, Record, default_documents, read_records
from scaletrain.recipes.corpus.sources import find_files

Document = tuple[str, str]  # a prompt, which is not trained on, and the text that follows it


def read_documents(file: str | None) -> list[Document]:
    """Text is cut at blank lines. A JSON line holds "text", or "prompt" and "completion". Default: Python's docs."""
    records: list[Record] = []
    if file is None:
        records += default_documents()
    else:
        for path in find_files(file):
            records += read_records(path, on_read=lambda done: None)
    documents = []
    parts = []
    for record in records:
        if isinstance(record, Chat):
            raise st.UsageError(f"{record.where}: a chat, which needs open_corpus from scaletrain.recipes.corpus.")
        parts.append(record.text)
        if not record.unfinished:
            documents.append((record.prompt, "".join(parts)))
            parts = []
    if not documents:
        raise st.UsageError(f"{file} holds no text.")
    return documents
