"""A second copy of the checkpoints, in a folder and on a real FTP server."""

import re
import shutil
import socket
import subprocess
import sys
import threading
import time

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

import scaletrain as st
from harness import checkpoints, distance, newest, rows, weights, whole_rows
from scaletrain.checkpoint.mirror.mirror import Mirror
from scaletrain.config.loading import load_config
from scaletrain.config.urls import hide_password
from toy import config, train


@pytest.fixture
def ftp(tmp_path):
    """The URL of a server on loopback that serves tmp_path/mirror."""
    options = ["-i", "127.0.0.1", "-p", "0", "-w", "-u", "me", "-P", "secret", "-d", tmp_path]
    with subprocess.Popen([sys.executable, "-m", "pyftpdlib", *options], stderr=subprocess.PIPE, text=True) as server:
        port = next(match[1] for line in server.stderr if (match := re.search(r"127\.0\.0\.1:(\d+)", line)))
        server.stderr.close()  # or its log would fill the pipe
        yield f"ftp://me:secret@127.0.0.1:{port}/mirror"
        server.kill()


@pytest.fixture(params=["folder", "ftp"])
def mirror(request, tmp_path):
    return request.getfixturevalue("ftp") if request.param == "ftp" else str(tmp_path / "mirror")


def settings(mirror, **changes):
    return {"every_steps": 1, "keep": 2, "mirror": mirror} | changes


def test_the_mirror_brings_a_lost_run_back(ranks, tmp_path, mirror):
    train(tmp_path / "whole", steps=9)
    ranks(2).run(train, tmp_path / "run", backend="fsdp", checkpoint=settings(mirror, milestones=[2], keep=1))
    assert "warning" not in ranks(2).output
    assert checkpoints(tmp_path / "mirror") == checkpoints(tmp_path / "run") == ["step-00000002", "step-00000006"]
    shutil.rmtree(tmp_path / "run")
    ranks(3).run(train, tmp_path / "run", steps=9, checkpoint=settings(mirror))
    assert "Fetching step-00000006" in ranks(3).output and "secret" not in ranks(3).output
    assert distance(weights(tmp_path / "run"), weights(tmp_path / "whole")) < 1e-5
    assert [row["step"] for row in rows(tmp_path / "run")] == list(range(1, 10))
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*.json"))


def spoil(checkpoint):
    path = checkpoint / "rank-00000.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")


def test_damage_on_either_side_is_made_up_for_by_the_other(tmp_path, mirror, capsys):
    for stop in (2, 4):
        train(tmp_path / "run", steps=stop, checkpoint={"mirror": mirror})
    expected = weights(tmp_path / "run")
    for checkpoint in (*(tmp_path / "run/checkpoints").iterdir(), newest(tmp_path / "mirror")):
        spoil(checkpoint)
    train(tmp_path / "run", steps=4, checkpoint={"mirror": mirror})
    assert "step-00000004 in the mirror is damaged" in capsys.readouterr().err
    assert distance(weights(tmp_path / "run"), expected) == distance(weights(tmp_path / "mirror"), expected) == 0

    shutil.rmtree(tmp_path / "run")
    for checkpoint in (tmp_path / "mirror/checkpoints").iterdir():
        spoil(checkpoint)
    with pytest.raises(st.ScaletrainError, match=r"Every checkpoint in the mirror .* is damaged"):
        train(tmp_path / "run", checkpoint={"mirror": mirror})


def test_a_copy_that_was_cut_short_is_not_resumed_from(tmp_path, mirror, capsys):
    for stop in (2, 4):
        train(tmp_path / "run", steps=stop, checkpoint={"mirror": mirror})
    (newest(tmp_path / "mirror") / "manifest.json").unlink()
    shutil.rmtree(tmp_path / "run")
    train(tmp_path / "run", checkpoint={"mirror": mirror})
    assert "Fetching step-00000002" in capsys.readouterr().out
    assert [row["step"] for row in rows(tmp_path / "run")] == list(range(1, 7))
    train(tmp_path / "whole")
    assert distance(weights(tmp_path / "run"), weights(tmp_path / "whole")) == 0


def test_a_copy_that_lost_a_file_is_made_again(tmp_path, mirror):
    train(tmp_path / "run", steps=2, checkpoint={"mirror": mirror})
    (newest(tmp_path / "mirror") / "rank-00000.safetensors").unlink()
    train(tmp_path / "run", steps=2, checkpoint={"mirror": mirror})
    assert distance(weights(tmp_path / "mirror"), weights(tmp_path / "run")) == 0


@pytest.mark.parametrize("store", ["ftp", "buckets"])
def test_a_rewind_and_a_copy_in_a_remote_mirror(request, tmp_path, capsys, store):
    url = request.getfixturevalue(store)
    saving = {"mirror": url if store == "ftp" else "s3://bucket/run", "milestones": [2, 4]}
    train(tmp_path / "a", steps=4, checkpoint=saving)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    train(tmp_path / "b", steps=5, checkpoint=saving)
    train(tmp_path / "a", steps=3, checkpoint=saving, resume_from=tmp_path / "a/checkpoints/step-00000002")
    for name, step in (("a", 3), ("b", 5)):
        expected = weights(tmp_path / name)
        shutil.rmtree(tmp_path / name)
        assert train(tmp_path / name, steps=1, checkpoint=saving).step == step
        assert distance(weights(tmp_path / name), expected) == 0
    assert "not copied" not in capsys.readouterr().err
    fs, root = fsspec.core.url_to_fs(saving["mirror"], skip_instance_cache=True)
    assert fs.exists(f"{root}/checkpoints/superseded-step-00000004/rank-00000.safetensors")


def test_a_failing_mirror_warns_and_catches_up_later(tmp_path, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"ftp://me:secret@127.0.0.1:{closed.getsockname()[1]}/run"
        assert train(tmp_path / "run", checkpoint=settings(url)).step == 6
    errors = capsys.readouterr().err
    assert "step-00000006 was not copied to the mirror" in errors and "secret" not in errors
    assert checkpoints(tmp_path / "run") == ["step-00000005", "step-00000006"]
    train(tmp_path / "run", checkpoint=settings(str(tmp_path / "mirror")))
    assert checkpoints(tmp_path / "mirror") == ["step-00000006"]


@pytest.mark.parametrize("login", ["me@lab.org:sesame", "me:sesame/street", "me:sesame?street", "me:sesame#street"])
def test_a_password_is_neither_stored_nor_printed(tmp_path, capsys, login):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        train(tmp_path, steps=1, checkpoint={"mirror": f"ftp://{login}@127.0.0.1:{closed.getsockname()[1]}/run"})
    texts = [*capsys.readouterr(), *(path.read_text("latin-1") for path in tmp_path.rglob("*.*"))]
    assert ":***@127.0.0.1" in texts[1]
    assert not any("sesame" in text or "street" in text for text in texts)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:a@b/c:d@host:22/run", "sftp://me:***@host:22/run"),
        ("zip://run::ftp://me:a::b@host/runs.zip", "zip://run::ftp://me:***@host/runs.zip"),
        ("abfs://box/run?sv=1&sig=abc", "abfs://box/run?sv=1&sig=***"),
        ("sftp://me@host:22/run", "sftp://me@host:22/run"),
        ("s3://bucket/at:noon@home", "s3://bucket/at:noon@home"),
    ],
)
def test_only_what_may_be_a_secret_is_hidden(url, shown):
    assert hide_password(url) == shown


def test_the_wait_for_a_slow_mirror_can_be_limited(tmp_path, monkeypatch, caplog):
    train(tmp_path / "run")
    released = threading.Event()
    mirror = Mirror(str(tmp_path / "mirror"), tmp_path / "run", load_config(config(tmp_path / "run")))
    monkeypatch.setattr(mirror, "_upload", lambda checkpoint: released.wait(60))
    mirror.submit(newest(tmp_path / "run"), milestone=False)
    started = time.monotonic()
    mirror.finish(seconds=0.2)
    assert 0.2 <= time.monotonic() - started < 10
    assert "lacks the newest checkpoint. The next start copies it." in caplog.text

    caplog.clear()
    released.set()
    mirror.finish()
    assert not mirror.busy() and not caplog.text


@pytest.fixture
def buckets(monkeypatch):
    """The names of the buckets behind s3:// URLs, which lead to a store in memory."""
    names = {"bucket"}

    class Buckets(MemoryFileSystem):
        """As in s3fs, a path starts with its bucket, and making a folder creates that bucket."""

        protocol = "s3"
        root_marker = ""

        @classmethod
        def _strip_protocol(cls, path):
            return path.removeprefix("s3://").strip("/")

        def makedirs(self, path, exist_ok=False):
            names.add(path.partition("/")[0])

        def exists(self, path):
            return path in names or super().exists(path)

    Buckets.store = {}
    Buckets.pseudo_dirs = [""]
    monkeypatch.setitem(_registry, "s3", Buckets)
    return names


def test_a_misspelt_bucket_is_named_and_not_created(tmp_path, buckets, capsys):
    assert train(tmp_path, checkpoint={"mirror": "s3://bukcet/run"}).step == 6
    warnings = capsys.readouterr().err.splitlines()
    assert buckets == {"bucket"}
    assert "can't be read" in warnings[0] and "was not copied" in warnings[-1]
    assert all("there is no bucket 'bukcet'" in warning for warning in warnings)


def test_an_empty_bucket_takes_a_new_run(tmp_path, buckets, capsys):
    for node in ("a", "b"):
        train(tmp_path / node, checkpoint={"mirror": "s3://bucket/runs/first"})
    output = capsys.readouterr()
    assert "Fetching step-00000006" in output.out and "warning" not in output.err
    assert distance(weights(tmp_path / "b"), weights(tmp_path / "a")) == 0


def test_another_runs_copies_are_never_overwritten_or_pruned(tmp_path, capsys):
    mirror = str(tmp_path / "mirror")
    train(tmp_path / "first", steps=3, checkpoint={"mirror": mirror})
    train(tmp_path / "second", steps=1, seed=1)
    train(tmp_path / "second", seed=1, checkpoint=settings(mirror, keep=1, milestones=[3]))
    assert "of another run" in capsys.readouterr().err
    name = "checkpoints/step-00000003/rank-00000.safetensors"
    assert (tmp_path / "mirror" / name).read_bytes() == (tmp_path / "first" / name).read_bytes()


def test_a_sweep_cannot_take_over_a_mirror_but_a_new_machine_can(tmp_path):
    mirrored = {"mirror": str(tmp_path / "mirror")}
    train(tmp_path / "first", steps=3, checkpoint=mirrored)
    with pytest.raises(st.UsageError, match=r"holds another run.*optimizer.lr: 0.05 -> 0.5"):
        train(tmp_path / "second", optimizer={"lr": 0.5}, checkpoint=mirrored)
    assert train(tmp_path / "elsewhere", steps=3, checkpoint=mirrored).metrics == whole_rows(tmp_path / "first")[-1]


def test_a_stale_folder_catches_up_from_the_mirror(tmp_path, capsys):
    for node, stop in (("a", 2), ("b", 5), ("a", 6)):
        train(tmp_path / node, stop_at_step=stop, checkpoint={"mirror": str(tmp_path / "mirror")})
    assert "Fetching step-00000005" in capsys.readouterr().out
    assert checkpoints(tmp_path / "a") == [f"step-0000000{n}" for n in (2, 5, 6)]
    assert rows(tmp_path / "a") == rows(tmp_path / "mirror") and len(rows(tmp_path / "a")) == 6


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("sfpt://127.0.0.1/x", "Protocol not known"),
        (None, "the same folder"),
        ("memory://me:***@x/y", "password"),
    ],
)
def test_a_mirror_that_can_never_work_is_refused_at_start(tmp_path, url, message):
    with pytest.raises(st.UsageError, match=message):
        train(tmp_path, checkpoint={"mirror": url or str(tmp_path)})
