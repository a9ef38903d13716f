"""The stored format: resharding, the manifest reader, and checkpoints that earlier releases wrote."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as strategy

import jobs
import scaletrain as st
from harness import distance, stored, train_job, weights
from scaletrain.checkpoint import tensorfile
from scaletrain.checkpoint.manifest import Progress, decode_manifest, seal
from scaletrain.checkpoint.reader import Checkpoint
from scaletrain.checkpoint.tensorfile import DamagedError
from scaletrain.checkpoint.writer import build_manifest, own_share, write_share
from scaletrain.pieces import Piece

# Written by zero3 on two ranks, three steps into FIXTURE_JOB. It must never be regenerated.
FIXTURE = Path(__file__).parent / "fixtures/format-1"
FIXTURE_STEP = FIXTURE / "checkpoints/step-00000003"
FIXTURE_JOB = jobs.LanguageModel(width=3, optimizer={"type": "AdamW", "lr": 0.01, "eps": 1e-4, "weight_decay": 0.01})

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def test_format_1_opens_whole_and_resumes(tmp_path):
    Checkpoint(FIXTURE_STEP).verify()
    st.load_weights(net := FIXTURE_JOB.build()["net"], FIXTURE)
    assert (
        distance({f"net/{k}": v for k, v in net.state_dict().items()}, jobs.plain_loop(FIXTURE_JOB, steps=3)[0]) < 1e-5
    )
    shutil.copytree(FIXTURE, tmp_path / "run")
    train_job(FIXTURE_JOB, tmp_path / "run")
    assert distance(weights(tmp_path / "run"), jobs.plain_loop(FIXTURE_JOB)[0]) < 1e-5


def write(folder, pieces_by_rank):
    record = Checkpoint(FIXTURE_STEP).manifest
    progress = Progress(
        **{key: getattr(record, key) for key in Progress.model_fields} | {"models": {}, "optimizers": {}}
    )
    receipts = [write_share(folder, rank, own_share(pieces), {}) for rank, pieces in enumerate(pieces_by_rank)]
    (folder / "manifest.json").write_bytes(build_manifest(progress, receipts).encode())
    return Checkpoint(folder)


def cuts(draw, numel, shards):
    inner = draw(strategy.lists(strategy.integers(0, numel), min_size=shards - 1, max_size=shards - 1))
    edges = [0, *sorted(inner), numel]
    return [(edges[i], edges[i + 1]) for i in range(shards)]


@seeded
@given(strategy.data(), strategy.integers(1, 4), strategy.integers(1, 3), strategy.integers(1, 5))
def test_any_layout_reads_what_any_layout_wrote(data, shards, replicas, readers):
    shapes = data.draw(strategy.lists(strategy.lists(strategy.integers(0, 7), max_size=3), min_size=1, max_size=4))
    dtypes = strategy.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool])
    generator = torch.Generator().manual_seed(0)
    tensors = {f"m/{i}": torch.randint(3, s, generator=generator).to(data.draw(dtypes)) for i, s in enumerate(shapes)}
    held = [[] for _ in range(shards * replicas)]
    for name, tensor in tensors.items():
        for place, (start, stop) in enumerate(cuts(data.draw, tensor.numel(), shards)):
            for replica in range(replicas):
                view = tensor.flatten()[start:stop]
                held[replica * shards + place].append(
                    Piece(name, "", start, view, tuple(tensor.shape), replica, replicas)
                )
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensorfile, "BLOCK_BYTES", 32)  # so that ranges straddle blocks
        checkpoint = write(Path(folder), held)
        assert all(tensors[key].tolist() == value.tolist() for key, value in stored(Path(folder))[1].items())
        for name, tensor in tensors.items():
            target = torch.full((tensor.numel(),), -1.0)
            checkpoint.fill(Piece(name, "", a, target[a:b], ()) for a, b in cuts(data.draw, tensor.numel(), readers))
            assert torch.equal(target, tensor.flatten().float())


def test_a_rank_reads_only_the_blocks_that_it_needs(tmp_path):
    tensor = torch.arange(2.0**21)
    halves = [[Piece("m/w", "", start, tensor[start : start + 2**20], (2**21,))] for start in (0, 2**20)]
    checkpoint = write(tmp_path, halves)
    (tmp_path / "rank-00000.safetensors").unlink()
    with (tmp_path / "rank-00001.safetensors").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\xff")
    assert torch.equal(checkpoint.read_range("m/w", 2**20 + 5, 2**20 + 2**19), tensor[2**20 + 5 : 2**20 + 2**19])
    with pytest.raises(DamagedError, match="fails its checksum"):
        checkpoint.read_range("m/w", 2**21 - 1, 2**21)


@pytest.mark.parametrize("second", [(3, 8), (5, 8), (4, 7)])
def test_pieces_that_overlap_or_leave_a_gap_are_never_committed(tmp_path, second):
    with pytest.raises(st.UsageError, match="don't fit together"):
        write(tmp_path, [[Piece("m/w", "", a, torch.ones(b - a), (8,))] for a, b in ((0, 4), second)])


@seeded
@given(strategy.data())
def test_every_flipped_bit_is_noticed(data):
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(FIXTURE_STEP, Path(scratch, "step"))
        path = data.draw(strategy.sampled_from(sorted(folder.iterdir())))
        raw = bytearray(path.read_bytes())
        raw[data.draw(strategy.integers(0, len(raw) - 1))] ^= 1 << data.draw(strategy.integers(0, 7))
        path.write_bytes(raw)
        with pytest.raises(DamagedError):
            Checkpoint(folder).verify()


def manifest_content():
    content = json.loads((FIXTURE_STEP / "manifest.json").read_text())
    del content["sha256"]
    return content


@settings(seeded, max_examples=200)
@given(strategy.data())
def test_a_malformed_manifest_with_a_right_checksum_is_an_orderly_error(data):
    parent = content = manifest_content()
    key = data.draw(strategy.sampled_from(["tensors", "files", "models", *content]))
    while isinstance(parent[key], dict | list) and parent[key] and data.draw(strategy.integers(0, 5)):
        parent = parent[key]
        key = data.draw(strategy.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
    parent[key] = data.draw(strategy.sampled_from([None, -1, 0, 1, 2**70, "../x", "F16", [], {}, [[1, 1, 9]], 0.5]))
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(FIXTURE_STEP, Path(scratch, "step"))
        (folder / "manifest.json").write_bytes(seal(content))
        try:
            checkpoint = Checkpoint(folder)
            values = {key: checkpoint.read(key).flatten() for key in checkpoint.manifest.tensors}
        except st.ScaletrainError:
            return
        assert all(len(values[key]) == spec.numel for key, spec in checkpoint.manifest.tensors.items())


@pytest.mark.parametrize("name", ["../rank-00000.safetensors", "/etc/passwd", "rank-00000.safetensors/../x", "a\n"])
def test_a_manifest_cannot_point_outside_its_folder(name):
    files, models, extras = manifest_content(), manifest_content(), manifest_content()
    files["files"][0]["name"] = name
    models["models"][name] = models["models"]["net"]
    extras["models"]["net"]["transformers"] = {name: "text"}
    for content in (files, models, extras):
        with pytest.raises(DamagedError, match="malformed"):
            decode_manifest(seal(content))


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "run")
    (tmp_path / "run/checkpoints/step-00000003/manifest.json").write_bytes(seal(manifest_content() | {"version": 3}))
    with pytest.raises(st.UsageError, match=r"format version 3.*Upgrade"):
        train_job(FIXTURE_JOB, tmp_path / "run")
