"""An export replaces an earlier export, wholly, and nothing else."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import scaletrain as st
from architectures import llama, unet
from harness import distance, stored
from scaletrain.cli import main
from toy import network, train, variant

FIXTURES = Path(__file__).parent / "fixtures"
FORMS = {"single": [], "sharded": ["--max-shard-size", "100B"], "pt": ["--format", "pt"]}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Two checkpoints of a model with a file of its own."""
    folder = tmp_path_factory.mktemp("run")
    task = variant(models=lambda self: {"net": st.Model(network, files={"classes.json": b"[]"})})
    train(folder, task, steps=2, checkpoint={"every_steps": 1, "keep": None})
    return sorted(folder.glob("checkpoints/step-*"))


def export(*arguments):
    return main(["export", *map(str, arguments)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("second", FORMS)
@pytest.mark.parametrize("first", FORMS)
def test_nothing_of_another_step_is_left(steps, tmp_path, first, second):
    assert export(steps[0], tmp_path / "out", *FORMS[first], "--optimizer") == 0
    (tmp_path / "out/net/README.md").write_text("mine")
    for folder in ("out", "fresh"):
        assert export(steps[1], tmp_path / folder, *FORMS[second]) == 0
    assert set(os.listdir(tmp_path / "out/net")) == {"README.md", *os.listdir(tmp_path / "fresh/net")}
    st.load_weights(net := network(), tmp_path / "out")
    assert torch.equal(net[0].weight, stored(steps[1])[1]["net/0.weight"])


def test_one_step_may_be_there_in_both_formats(steps, tmp_path, caplog):
    assert export(steps[0], tmp_path, "--optimizer") == export(steps[0], tmp_path, "--format", "pt") == 0
    assert sorted(os.listdir(tmp_path / "net")) == ["classes.json", "model.pt", "model.safetensors", "optimizer.pt"]
    assert distance(torch.load(tmp_path / "net/model.pt"), load_file(tmp_path / "net/model.safetensors")) == 0
    st.load_weights(network(), tmp_path)
    assert "may differ" not in caplog.text
    torch.save(network().state_dict(), tmp_path / "net/model.pt")
    st.load_weights(network(), tmp_path)
    assert "may differ" in caplog.text


def someones(name):
    def write(folder):
        save = save_file if name.endswith("safetensors") else torch.save
        save(network().state_dict(), folder / name)

    return write


@pytest.mark.parametrize(
    ("write", "form"),
    [
        (lambda folder: llama().save_pretrained(folder, max_shard_size="4KB"), "single"),
        (lambda folder: llama().save_pretrained(folder), "sharded"),
        (lambda folder: unet().save_pretrained(folder), "single"),
        (someones("model.safetensors"), "single"),
        (someones("model.safetensors"), "pt"),
        (someones("model-00001-of-00007.safetensors"), "sharded"),
        (someones("model.pt"), "pt"),
        (someones("pytorch_model.bin"), "pt"),
        (lambda folder: (folder / "classes.json").write_text("['cat']"), "single"),
    ],
)
@pytest.mark.parametrize("after_an_export", [False, True])
def test_someone_elses_files_stop_it_before_it_writes(steps, tmp_path, capsys, write, form, after_an_export):
    (tmp_path / "net").mkdir()
    if after_an_export:
        export(steps[0], tmp_path)
    write(tmp_path / "net")
    before = contents(tmp_path)
    assert export(steps[1], tmp_path, *FORMS[form]) == 2
    assert "no export wrote" in capsys.readouterr().err and contents(tmp_path) == before
    assert export(steps[1], tmp_path, *FORMS[form], "--overwrite") == 0
    st.load_weights(net := network(), tmp_path / "net")
    assert torch.equal(net[0].weight, stored(steps[1])[1]["net/0.weight"])


def test_an_export_that_was_renamed_to_keep_it_stays(steps, tmp_path):
    export(steps[0], tmp_path)
    (tmp_path / "net/model.safetensors").rename(tmp_path / "net/early.safetensors")
    early = (tmp_path / "net/early.safetensors").read_bytes()
    assert export(steps[1], tmp_path) == 0
    assert (tmp_path / "net/early.safetensors").read_bytes() == early
    assert (tmp_path / "net/model.safetensors").read_bytes() != early


@pytest.mark.parametrize("second", FORMS)
@pytest.mark.parametrize("first", FORMS)
def test_an_export_of_the_first_release_is_replaced(tmp_path, first, second):
    shutil.copytree(FIXTURES / "unmarked-exports" / first, tmp_path / "out")
    for folder in ("out", "fresh"):
        assert export(FIXTURES / "format-1", tmp_path / folder, *FORMS[second]) == 0
    assert sorted(os.listdir(tmp_path / "out/net")) == sorted(os.listdir(tmp_path / "fresh/net"))
