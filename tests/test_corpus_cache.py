"""The token cache is built once, follows its inputs, and survives kills. A long build is no hang."""

import multiprocessing
import os
import shutil
import signal
import time

import pytest
import torch.distributed as dist

import scaletrain as st
from corpora import TEMPLATES, listed, tokenizer_of, write_rows
from scaletrain.recipes.corpus import cache, open_corpus, opening
from toy import Toy, train

ROWS = [{"text": f"Row {number}"} for number in range(20)]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("SCALETRAIN_CACHE", str(tmp_path / "cache"))
    return write_rows(tmp_path / "data/a.jsonl", ROWS)


def calls_of(monkeypatch, module, name):
    calls = []
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def test_the_key_is_the_content_and_the_tokenizer(tmp_path, data, monkeypatch):
    builds = calls_of(monkeypatch, opening, "write_tokens")
    tokenizer = tokenizer_of()
    first = listed(open_corpus(data, tokenizer, 16))
    tokenizer("used meanwhile", truncation=True, max_length=2)
    assert listed(open_corpus(shutil.copy(data, tmp_path / "copy.jsonl"), tokenizer, 16)) == first
    assert len(open_corpus(data, tokenizer_of(), 3)) > len(first) and len(builds) == 1

    assert listed(open_corpus(shutil.copy(data, tmp_path / "copy.txt"), tokenizer, 16)) != first
    tokenizer.add_tokens(["Row"])
    assert listed(open_corpus(data, tokenizer, 16)) != first
    tokenizer.chat_template = TEMPLATES["chatml"]
    open_corpus(data, tokenizer, 16)
    assert len(builds) == 4 and os.listdir(tmp_path / "data") == ["a.jsonl"]


def test_a_file_is_hashed_again_only_once_it_has_changed(tmp_path, data, monkeypatch):
    monkeypatch.setattr(cache, "_CLOCK_GRAIN_SECONDS", 0.05)
    hashes = calls_of(monkeypatch, cache, "_hash")
    tokenizer = tokenizer_of()
    time.sleep(0.1)
    assert listed(open_corpus(data, tokenizer, 16)) == listed(open_corpus(data, tokenizer, 16)) and len(hashes) == 1
    before = os.stat(data)
    write_rows(tmp_path / "data/a.jsonl", [{"text": "Cow 0"}, *ROWS[1:]])
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `rsync -t` would, and the size is the same
    time.sleep(0.1)
    assert tokenizer.decode(open_corpus(data, tokenizer, 16)[0][0]) == "Cow 0</s>"


def test_a_file_that_changes_during_the_build_is_not_cached(tmp_path, data, monkeypatch):
    write_tokens = opening.write_tokens

    def overtaken(*arguments):
        write_rows(tmp_path / "data/a.jsonl", ROWS[1:])
        write_tokens(*arguments)

    monkeypatch.setattr(opening, "write_tokens", overtaken)
    with pytest.raises(st.UsageError, match="has changed while it was read"):
        open_corpus(data, tokenizer_of(), 16)
    assert not list(tmp_path.glob("cache/tokens-*")) and not list(tmp_path.glob("cache/partial/*"))


@pytest.mark.parametrize("file", ["tokens-*/tokens", "tokens-*/manifest.json", "examples-*/examples"])
def test_a_damaged_entry_is_built_again(tmp_path, data, caplog, file):
    expected = listed(open_corpus(data, tokenizer_of(), 16))
    os.truncate(next(tmp_path.glob(f"cache/{file}")), 12)
    assert listed(open_corpus(data, tokenizer_of(), 16)) == expected and "is damaged" in caplog.text


def test_an_open_corpus_outlives_its_cache(tmp_path, data):
    corpus = open_corpus(data, tokenizer_of(), 16)
    expected = listed(corpus)
    shutil.rmtree(tmp_path / "cache")
    assert listed(corpus) == expected


def test_a_cache_that_cannot_be_written_is_named_with_the_fix(data):
    with pytest.raises(st.UsageError, match=r"Can't write the token cache .* Set task_args\.cache_dir"):
        open_corpus(data, tokenizer_of(), 16, f"{data}/cache")


def killed_at_sync(data, tokenizer, number):
    left = iter(range(number, -1, -1))
    os.fsync = lambda descriptor: next(left) or os.kill(os.getpid(), signal.SIGKILL)
    open_corpus(data, tokenizer, 16)


@pytest.mark.parametrize("number", [0, 3, 4])  # the tokens' first and last files, and the examples' first
def test_a_kill_leaves_nothing_wrong_and_its_leftovers_go(tmp_path, data, number):
    tokenizer = tokenizer_of("slow")
    process = multiprocessing.get_context("fork").Process(target=killed_at_sync, args=(data, tokenizer, number))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and list(tmp_path.glob("cache/partial/*"))
    open_corpus(write_rows(tmp_path / "other.jsonl", ROWS[:1]), tokenizer, 16)
    assert not list(tmp_path.glob("cache/partial/*"))
    assert listed(open_corpus(data, tokenizer, 16)) == listed(open_corpus(data, tokenizer, 16, tmp_path / "fresh"))


def test_the_work_of_a_live_build_is_no_leftover(tmp_path):
    shared = cache.Cache(str(tmp_path))
    elsewhere = tmp_path / "partial/b@another-host@1"
    elsewhere.mkdir(parents=True)

    def build(folder):
        shared.remove_leftovers()
        return {"kept": folder.exists() and elsewhere.exists()}

    assert shared.entry("a", build)[1] == {"kept": True}
    os.utime(elsewhere, (0, 0))
    shared.remove_leftovers()
    assert not elsewhere.exists()


class SlowToRead(Toy):
    """Reading takes a rank its `seconds`, and leaves a mark."""

    def __init__(self, data: str, caches, seconds, reports: bool = True):
        super().__init__()
        self.options = data, caches[dist.get_rank()], seconds[dist.get_rank()], reports

    def data(self):
        data, folder, seconds, reports = self.options
        read_records = opening.read_records

        def slowly(file, on_read):
            with open(f"{data}.readers", "a") as marks:
                marks.write("x")
            for record in read_records(file, on_read):
                time.sleep(seconds / len(ROWS))
                if reports:
                    on_read(0)
                yield record

        opening.read_records = slowly
        try:
            assert len(open_corpus(data, tokenizer_of("slow"), 16, folder)) == len(ROWS)
        finally:
            opening.read_records = read_records
        return super().data()


def slow_start(ranks, tmp_path, data, caches, seconds, **more):
    arguments = {"data": data, "caches": [str(tmp_path / name) for name in caches], "seconds": seconds, **more}
    ranks(2).run(train, tmp_path / "warm", steps=1)  # imports, which would use the limit up
    return ranks(2).attempt(train, tmp_path / "run", SlowToRead, task_args=arguments, watchdog={"startup_seconds": 4})


@pytest.mark.parametrize(
    ("caches", "seconds", "readers"),
    [(["shared", "shared"], [7, 7], "x"), pytest.param(["node-0", "node-1"], [0, 7], "xx", marks=pytest.mark.full)],
    ids=["shared", "node-local"],
)
def test_one_rank_builds_each_cache_and_no_watchdog_minds(ranks, tmp_path, data, caches, seconds, readers):
    outcomes = slow_start(ranks, tmp_path, data, caches, seconds)
    assert [outcome.error for outcome in outcomes] == [None, None]
    assert (tmp_path / "data/a.jsonl.readers").read_text() == readers


@pytest.mark.full
def test_a_build_that_makes_no_progress_is_a_hang(ranks, tmp_path, data):
    outcomes = slow_start(ranks, tmp_path, data, ["shared", "shared"], [60, 60], reports=False)
    assert outcomes and all(outcome.error for outcome in outcomes)
    assert "No progress" in next(tmp_path.glob("run/failures/*")).read_text()


def test_a_bad_row_ends_every_rank_with_its_line(ranks, tmp_path, data):
    write_rows(tmp_path / "data/a.jsonl", [*ROWS, {}])
    outcomes = slow_start(ranks, tmp_path, data, ["shared", "shared"], [0, 0])
    assert len(outcomes) == 2 and all("a.jsonl, line 21" in str(outcome.error) for outcome in outcomes)
