"""Text in every kind of file gives the examples that the released recipe made of it."""

import gzip
import json
import logging
import pickle
import random
import re

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

import scaletrain as st
from corpora import PROSE, listed, tokenizer_of, write_rows
from scaletrain.recipes.corpus import encoding, files, open_corpus, storage
from scaletrain.recipes.texts import read_documents

KINDS = ["bytes", "pieces", "slow"]
ROWS = [{"text": f"Row {number} says " + "more " * number} for number in range(70)]


def released_examples(documents, tokenizer, max_length):
    """What release 41d4f0f trained on."""
    examples = []
    for prompt, text in documents:
        head = tokenizer(prompt)["input_ids"]
        tail = [*tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], tokenizer.eos_token_id]
        tokens, labels = head + tail, [-100] * len(head) + tail
        starts = [0] if prompt else range(0, len(tokens) - 1, max_length - 1)
        examples += [(tokens[start : start + max_length], labels[start : start + max_length]) for start in starts]
    return examples


def released_paragraphs(text):
    parts = re.split(r"\n\s*\n", re.sub(r"\r\n?", "\n", text))
    return [("", part.strip("\n")) for part in parts if part.strip()]


def examples_of(rows):
    return released_examples([("", row["text"]) for row in rows], tokenizer_of(), 16)


def opened(data, **options):
    return listed(open_corpus(data, tokenizer_of(), 16, **options))


@pytest.fixture
def small_steps(monkeypatch):
    """Every boundary between chunks, batches and blocks then falls inside a small file."""
    monkeypatch.setattr(files, "_CHUNK", 7)
    monkeypatch.setattr(encoding, "_BATCH", 150)
    monkeypatch.setattr(storage, "_ROWS_AT_ONCE", 4)
    monkeypatch.setattr(storage, "_WINDOWS_AT_ONCE", 3)


@pytest.mark.parametrize(("kind", "codec"), [("bytes", "utf-8"), ("pieces", "utf-8-sig"), ("slow", "utf-16")])
def test_json_lines_give_the_released_examples(tmp_path, small_steps, kind, codec):
    lines = [
        '{"text": "plain, and longer than one example can hold", "id": 1}',
        "  ",
        '{" Prompt ": "a\u2028b", "COMPLETION": " c", "id": "two", "text": 3}',
        '\ufeff{"text": "", "id": [3]}',
        '{"prompt": "a prompt that leaves no room at all for what follows it", "completion": "lost"}',
        '{"prompt": "", "completion": "no prompt, so this goes on in further examples"}',
        '{"text": "2020-01-01", "messages": [], "instruction": "é"}',
        '{"prompt": "q", "completion": ""}',
    ]
    documents = [
        ("", "plain, and longer than one example can hold"),
        ("a\u2028b", " c"),
        ("", ""),
        ("a prompt that leaves no room at all for what follows it", "lost"),
        ("", "no prompt, so this goes on in further examples"),
        ("", "2020-01-01"),
        ("q", ""),
    ]
    (tmp_path / "a.JSONL").write_text("\n".join(lines), codec, newline="\r\n")
    tokenizer = tokenizer_of(kind)
    assert read_documents(tmp_path / "a.JSONL") == documents
    for max_length in (2, 9):
        corpus = open_corpus(str(tmp_path / "a.JSONL"), tokenizer, max_length)
        assert listed(corpus) == released_examples(documents, tokenizer, max_length)
        assert [corpus.length(index) for index in range(len(corpus))] == [len(tokens) for tokens, _ in corpus]
    assert corpus[-1][0].dtype == corpus[0][1].dtype == torch.int64 and not corpus.is_chat


def test_any_text_is_cut_into_the_released_paragraphs(tmp_path, small_steps):
    generator = random.Random(0)
    for _ in range(300):
        text = "a" + "".join(generator.choices(["\n", "\r\n", "\r", " ", "\t", "\x0c", "\u2028", "é", "word"], k=40))
        text = text[generator.randrange(2) :] + "z" + "\n" * generator.randrange(3)
        (tmp_path / "a.log").write_bytes(text.encode())
        assert read_documents(tmp_path / "a.log") == released_paragraphs(text), repr(text)


def test_the_default_text_gives_the_released_examples():
    tokenizer = tokenizer_of()
    assert listed(open_corpus(None, tokenizer, 128)) == released_examples(released_paragraphs(PROSE), tokenizer, 128)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("space", ["\n", " ", ""])
def test_a_text_without_blank_lines_is_tokenized_in_pieces_to_the_same_tokens(tmp_path, monkeypatch, kind, space):
    monkeypatch.setattr(files, "_CHUNK", 1500)
    monkeypatch.setattr(encoding, "_PIECE", 600)
    monkeypatch.setattr(encoding, "_UNBROKEN", 800)
    monkeypatch.setattr(encoding, "_BATCH", 1000)
    text = "before\n\n" + space.join(PROSE[:9000].split()) + "\n\nafter"
    (tmp_path / "a.txt").write_text(text)
    tokenizer = tokenizer_of(kind)
    expected = released_examples(released_paragraphs(text), tokenizer, 64)
    sizes = []
    ids = encoding.Encoder._ids

    def watched(encoder, texts, **options):
        sizes.extend(map(len, texts))
        return ids(encoder, texts, **options)

    monkeypatch.setattr(encoding.Encoder, "_ids", watched)
    assert listed(open_corpus(str(tmp_path / "a.txt"), tokenizer, 64)) == expected
    assert max(sizes) < 1700


@pytest.mark.parametrize("opening", ["", "["])
def test_a_huge_row_gets_a_warning(tmp_path, monkeypatch, small_steps, caplog, opening):
    monkeypatch.setattr(files, "_LONG_ROW", 70)
    (tmp_path / "a.json").write_text(opening + json.dumps({"text": "long " * 30}) + "]" * len(opening))
    assert read_documents(tmp_path / "a.json") == [("", "long " * 30)]
    assert caplog.text.count("held in memory whole") == 1 and "a.json, line 1" in caplog.text


def test_ids_past_16_bits_are_kept(tmp_path):
    tokenizer = tokenizer_of()
    tokenizer.add_tokens([f"<{number}>" for number in range(66_000)])
    corpus = open_corpus(write_rows(tmp_path / "a.jsonl", [{"text": "<65999>"}]), tokenizer, 8)
    assert corpus[0][0].tolist() == [len(tokenizer) - 1, tokenizer.eos_token_id]


@pytest.mark.parametrize("name", ["a.json", "pretty.json", "a.jsonl.gz", "a.jsonl.zst", "a.jsonl.bz2", "a [1].parquet"])
def test_every_format_gives_the_same_examples(tmp_path, small_steps, name):
    path = tmp_path / name
    if name.endswith(".json"):
        path.write_text(json.dumps(ROWS, indent=2 if "pretty" in name else None))
    elif name.endswith(".parquet"):
        table = pyarrow.Table.from_pylist([{"Text": row["text"], "prompt": None, "image": b"\xff"} for row in ROWS])
        pyarrow.parquet.write_table(table, path, row_group_size=9)
    else:
        with pyarrow.output_stream(str(path)) as stream:
            stream.write("\n".join(map(json.dumps, ROWS)).encode())
    assert opened(str(path), cache_dir=tmp_path / "cache") == examples_of(ROWS)


def test_lists_globs_and_folders_keep_their_order(tmp_path):
    names = [write_rows(tmp_path / name, ROWS[at : at + 2]) for at, name in ((0, "a.jsonl"), (2, "b/c.jsonl"))]
    (tmp_path / "d.txt").write_text(ROWS[4]["text"])
    for stray in ("README.md", ".hidden.jsonl", "photo.png"):
        (tmp_path / stray).write_text("no data")
    assert opened(names[::-1]) == examples_of(ROWS[2:4] + ROWS[:2])
    assert opened(f"{tmp_path}/**/*.jsonl") == examples_of(ROWS[:4])
    assert opened(str(tmp_path)) == opened(tmp_path, split="validation") == examples_of(ROWS[:5])


@pytest.mark.parametrize("layout", ["saved", "hub", "folders", "card"])
def test_a_dataset_folder_gives_one_split(tmp_path, layout):
    folder = tmp_path / "set [1]"
    parts = {"train": ROWS[:6], "validation": ROWS[6:9]}
    if layout == "saved":
        sets = {name: datasets.Dataset.from_list(rows) for name, rows in parts.items()}
        datasets.DatasetDict(sets).save_to_disk(tmp_path / "plain", num_shards={"train": 2, "validation": 1})
        (tmp_path / "plain").rename(folder)
        (folder / "train/cache-123.arrow").write_text("what a map has left")
        assert opened(folder / "validation") == examples_of(parts["validation"])
    else:
        pattern = {"hub": "data/{0}-00000-of-00001.jsonl", "folders": "{0}/a.jsonl", "card": "{1}.jsonl"}[layout]
        for name, rows in parts.items():
            write_rows(folder / pattern.format(name, name[0]), rows)
    if layout == "card":
        splits = [{"split": name, "path": f"{name[0]}.*"} for name in parts]
        (folder / "README.md").write_text(f"---\nconfigs: [{{config_name: default, data_files: {splits}}}]\n---\n")
    assert opened(folder) == examples_of(parts["train"])
    assert opened(f"{folder}:validation") == opened(folder, split="validation") == examples_of(parts["validation"])
    with pytest.raises(st.UsageError, match="no split 'test', only: train, validation"):
        opened(f"{folder}:test")


def test_held_out_files_are_never_trained_on_silently(tmp_path, caplog):
    write_rows(tmp_path / "test.jsonl", ROWS[:2])
    with pytest.raises(st.UsageError, match=f"no split 'train'.*{tmp_path}:test"):
        opened(tmp_path)
    write_rows(tmp_path / ".hub/train.jsonl", ROWS[2:4])
    with pytest.raises(st.UsageError, match="no split 'validation', only: train"):
        opened(tmp_path / ".hub", split="validation")
    write_rows(tmp_path / "train.jsonl", ROWS[2:4])
    assert opened(f"{tmp_path}/*.jsonl") == examples_of(ROWS[:4])
    assert "test.jsonl, which is named like held-out data" in caplog.text


def test_the_split_that_is_suggested_suits_its_use(tmp_path):
    for name in ("test_sft", "train_sft"):
        write_rows(tmp_path / f"data/{name}-00000-of-00001.jsonl", ROWS[:2])
    for split, suggested in [("train", "train_sft"), ("validation", "test_sft")]:
        with pytest.raises(st.UsageError, match=f'as in "{tmp_path}:{suggested}"'):
            opened(tmp_path, split=split)


def test_files_that_are_in_no_split_get_a_warning(tmp_path, caplog):
    write_rows(tmp_path / "how-to-train-a-dog.jsonl", ROWS[:2])
    opened(tmp_path)
    assert "are not read" not in caplog.text
    write_rows(tmp_path / "cats.jsonl", ROWS[2:4])
    assert opened(tmp_path) == examples_of(ROWS[:2])
    assert "1 file(s) are in none and are not read, such as cats.jsonl" in caplog.text


def test_a_subfolder_may_be_named_like_a_file(tmp_path):
    write_rows(tmp_path / "table.json/part-0.json", ROWS[:2])
    assert opened(tmp_path) == examples_of(ROWS[:2])


def test_a_row_with_a_prompt_and_a_text_is_told_both_ways_out(tmp_path):
    with pytest.raises(st.UsageError, match=r'line 1: has both "prompt" and "text". Remove .* or rename'):
        opened(write_rows(tmp_path / "a.jsonl", [{"prompt": "Write a story.", "text": "Once"}]))


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n', "a.jsonl, line 3: not one JSON object"),
        ("a.jsonl", b'{"text": "a"}\r\n{"txt": "b"}', 'a.jsonl, line 2: needs a string under "text"'),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud800"}', "a.jsonl, line 2: holds half of a surrogate"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n3\n'), "a.jsonl.gz, line 2: needs"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 9)[:-12], "Can't read .*a.jsonl.gz"),
        ("a.json", b'[{"text": "a"},\n {"text": 1}]', r"a.json, line 2 \(item 2\): needs"),
        ("a.json", b'[{"text": "a"},\n {"text":\n oops}]', "a.json, line 3: not valid JSON"),
        ("a.json", b'[{"text": "a"},\n {"text": "b"}', "a.json, line 2: not one whole JSON array"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "a.json, line 2: not one whole JSON array"),
        ("a.json", b" [ ] ", "a.json holds no text"),
        ("a.txt", b"one\ntwo\nthr\xe9e", "a.txt, line 3: not UTF-8"),
        ("a.txt", b"one\nt\0wo", "a.txt, line 2: a NUL byte"),
        ("a.txt", b"\n \n", "a.txt holds no text"),
        ("a.parquet", b"PAR1 and no more", "Can't read .*a.parquet as Parquet"),
    ],
)
def test_a_malformed_file_is_named_with_its_line(tmp_path, small_steps, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(st.UsageError, match=complaint):
        opened(tmp_path / name)


def test_a_malformed_table_is_named_with_its_row(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*ROWS, {"text": None}]), tmp_path / "a.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"body": ["a"]}), tmp_path / "b.parquet")
    with pytest.raises(st.UsageError, match=r"a\.parquet, row 71: needs"):
        opened(tmp_path / "a.parquet")
    with pytest.raises(st.UsageError, match=r"b\.parquet has the columns \['body'\]"):
        opened(tmp_path / "b.parquet")


@pytest.mark.parametrize(
    ("data", "complaint"), [("a.txt", "No such"), ("*.txt", "No file"), (".", "no data"), ([], "a")]
)
def test_missing_data_is_named(tmp_path, monkeypatch, data, complaint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(st.UsageError, match=complaint):
        opened(data)


def test_every_start_reports_what_is_lost(tmp_path, caplog):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": "b" * 30}]
    rows += [{"prompt": "a" * 30, "completion": "b"}, {"text": "a", "instruction": "b", "output": "c"}]
    data = write_rows(tmp_path / "a.jsonl", rows)
    caplog.set_level(logging.INFO, "scaletrain")
    for _ in range(2):
        caplog.clear()
        assert len(open_corpus(data, tokenizer_of("slow"), 16)) == 4
        assert "2 row(s) are longer than max_length, 16 tokens, and are cut short. 1 have nothing" in caplog.text
        assert "4 examples of 39 tokens" in caplog.text and "1 row(s) hold a chat, but" in caplog.text


def test_a_corpus_pickles_without_its_tokens(tmp_path):
    pickled = pickle.dumps(open_corpus(write_rows(tmp_path / "a.jsonl", ROWS), tokenizer_of(), 16))
    assert len(pickled) < 2000 and listed(pickle.loads(pickled)) == examples_of(ROWS)


IDS = np.random.default_rng(0).integers(0, 500, 100)


def llm_c(magic, dtype, count=100):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, count
    return header.tobytes() + IDS.astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, IDS.astype("<u2").tobytes()) for name in ("a.bin", "a.u16")),
        *((name, IDS.astype("<u4").tobytes()) for name in ("a.bin", "a.u32")),
        ("a.bin", IDS.astype("<i8").tobytes()),
        ("a.bin", llm_c(20240520, "<u2")),
        ("a.bin", llm_c(20240801, "<u4")),
        *(("a.npy", IDS.astype(dtype)) for dtype in ("<u2", ">i4", "<i8")),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_token_files_are_read_in_place(tmp_path, name, content):
    if name.endswith(".npy"):
        np.save(tmp_path / name, content)
    else:
        (tmp_path / name).write_bytes(content)
    windows = [IDS[start : start + 16].tolist() for start in range(0, 99, 15)]
    corpus = open_corpus([str(tmp_path / name)] * 2, tokenizer_of(), 16, str(tmp_path / "cache"))
    assert listed(pickle.loads(pickle.dumps(corpus))) == [(window, window) for window in windows * 2]
    assert [corpus.length(index) for index in (5, 6, 7)] == [16, 10, 16] and not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (np.array([*IDS, 500], "<u2").tobytes(), "token 101: the id 500 is beyond the tokenizer's 500 ids"),
        (np.array([*IDS, 70_000], "<u4").tobytes(), "token 101: the id 70000 is beyond"),
        (np.array([5, 0, 7, 0], "<u2").tobytes(), "could hold 16-bit or 32-bit ids.*u16"),
        (IDS.astype("<u2").tobytes()[:-1], "ends in the middle"),
        (llm_c(20240520, "<u2", count=200), "doesn't hold the 200 tokens"),
        (b"", "fewer than two tokens"),
    ],
    ids=["beyond", "beyond-32", "ambiguous", "odd", "short", "empty"],
)
def test_a_bad_token_file_is_refused(tmp_path, content, complaint):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(st.UsageError, match=complaint):
        opened(tmp_path / "a.bin")


def test_an_id_that_the_first_look_misses_is_refused_when_it_is_read(tmp_path):
    ids = np.tile(IDS, 10_000).astype("<u2")
    ids[30_001] = 600
    ids.tofile(tmp_path / "a.bin")
    corpus = open_corpus(str(tmp_path / "a.bin"), tokenizer_of(), 16)
    with pytest.raises(st.UsageError, match=r"a\.bin, token 30002: the id 600"):
        corpus[2000]
