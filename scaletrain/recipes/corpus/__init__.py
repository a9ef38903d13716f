"""Text, chats and preference pairs as token examples, read from a cache on disk. docs/corpora.md describes them."""

from scaletrain.recipes.corpus.examples import Corpus, Pairs
from scaletrain.recipes.corpus.opening import open_corpus, open_pairs
from scaletrain.recipes.corpus.tokenizer import end_of_turn_ids, open_tokenizer

__all__ = ["Corpus", "Pairs", "end_of_turn_ids", "open_corpus", "open_pairs", "open_tokenizer"]
