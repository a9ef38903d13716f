"""A program written against a release keeps working, and what it stored opens whole.

fixtures/released/record.py records a release. A failure here calls for mending the package, not the record.
"""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fixtures.released import interface, program

import scaletrain as st
from harness import ROOT, distance, whole_rows
from ranks import ENGINES
from scaletrain.cli import main

RECORDS = Path(__file__).parent / "fixtures/released"
RELEASES = sorted(path.parent for path in RECORDS.glob("*/interface.json"))
LAST_STEP = 8  # where early stopping ends the program

KNOWN_DIFFERENCES = {
    "41d4f0f": {
        # None means 2, except on a machine with one GPU, where two ranks are refused.
        "st.verify > nproc: default was '2', and is 'None'",
        "scaletrain verify > --nproc: default was '2', and is 'None'",
        # Unless the class has an argument of that name, which test_groups.py checks.
        "config > optimizer > clip_value is kept from the optimizer's constructor",
        "config > optimizers > clip_value is kept from the optimizer's constructor",
        "config > optimizer > groups > ndim is kept from the optimizer's constructor",
        "config > optimizers > groups > ndim is kept from the optimizer's constructor",
        "config > optimizer > groups > type is kept from the optimizer's constructor",
        "config > optimizers > groups > type is kept from the optimizer's constructor",
    }
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    return interface.watch_a_run(tmp_path_factory.mktemp("watched"))


def test_the_first_release_is_on_record():
    assert RECORDS / "41d4f0f" in RELEASES


def test_nothing_that_was_released_is_gone_or_changed(release, watched):
    released = json.loads((release / "interface.json").read_text())
    found = set(interface.breaks(released, interface.describe(watched.objects)))
    found -= KNOWN_DIFFERENCES.get(release.name, set())
    assert not found, "\n".join(sorted(found))


def test_a_task_is_handed_instances_of_the_public_classes(watched):
    for name in ("Step", "Evaluation", "Context", "Result"):
        assert isinstance(watched.objects[name], getattr(st, name)), name


def test_the_same_seed_gives_the_same_order_of_examples(release, watched):
    assert watched.order == json.loads((release / "order.json").read_text())


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda config, task=None, added=0, *, other=1: None, None),
        (lambda config=None, task=None: None, None),
        (lambda config: None, "st.train > task is gone"),
        (lambda settings, task=None: None, "st.train > config is gone"),
        (lambda config, added=0, task=None: None, "st.train > task: position was 1, and is 2"),
        (lambda config, *, task=None: None, "st.train > task: position was 1, and is None"),
        (lambda config, /, task=None: None, "st.train > config: by keyword was True, and is None"),
        (lambda config, task=0: None, "st.train > task: default was 'None', and is '0'"),
        (lambda config, task: None, "st.train > task has become required"),
        (lambda config, task=None, *, added: None, "st.train > added has become required"),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(changed, complaint):
    def described(function):
        return {"st.train": {"is": "function"}} | interface.arguments("st.train", function)

    found = interface.breaks(described(lambda config, task=None: None), described(changed))
    if complaint:
        assert complaint in found
    else:
        assert not found


def test_batch_scripts_get_a_port():
    words = [sys.executable, "-m", "scaletrain.cluster.port"]
    printed = subprocess.check_output(words, cwd=ROOT, env=os.environ | {"SLURM_JOB_ID": "7"}, text=True, timeout=60)
    assert 1024 <= int(printed) < 32768


def plain_loop(release, steps):
    """The program's models after `steps`, and g's moving average, in plain PyTorch."""
    g = program.network(3)
    d = program.network(1)
    average = copy.deepcopy(g)
    g_optimizer = torch.optim.AdamW(g.parameters(), lr=0.05, eps=1e-4)
    d_optimizer = torch.optim.SGD(d.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(g_optimizer, patience=1)
    inputs = torch.stack([example["x"] for example in program.examples()])
    order = json.loads((release / "order.json").read_text())

    for step in range(1, steps + 1):
        x = inputs[order[step - 1]]
        fake = g(x).detach()
        g_optimizer.zero_grad()
        program.generator_loss(g, d, x, weight=0.8 ** (step - 1)).backward()
        g_optimizer.step()

        d_optimizer.zero_grad()
        program.critic_loss(d, x, fake).backward()
        torch.nn.utils.clip_grad_norm_(d.parameters(), 0.5)
        d_optimizer.step()

        with torch.no_grad():
            for mean, value in zip(average.parameters(), g.parameters(), strict=True):
                mean.lerp_(value, 0.2)
        if step % 2 == 0:
            scheduler.step(abs(step - program.BEST_STEP))
    return torch.nn.ModuleDict({"g": g, "d": d, "average": average}).state_dict()


def loaded(path):
    models = torch.nn.ModuleDict({"g": program.network(3), "d": program.network(1), "average": program.network(3)})
    st.load_weights(models["g"], path, model="g")
    st.load_weights(models["d"], path, model="d")
    st.load_weights(models["average"], path, model="g", ema=True)
    return models.state_dict()


def test_a_stored_run_gives_its_weights_and_its_best(release, tmp_path):
    run = shutil.copytree(release / "run", tmp_path / "run")
    assert distance(loaded(run), plain_loop(release, program.STOP_STEP)) < 1e-5

    assert main(["export", str(run), str(tmp_path / "best"), "--best"]) == 0
    best = torch.nn.ModuleDict({"g": program.network(3), "d": program.network(1)})
    for name, module in best.items():
        st.load_weights(module, tmp_path / "best", model=name)
    expected = plain_loop(release, program.BEST_STEP)
    assert distance(best.state_dict(), {key: expected[key] for key in best.state_dict()}) < 1e-5


def resume(folder, backend):
    return st.train(program.CONFIG | {"output_dir": str(folder), "backend": backend})


@pytest.mark.parametrize("backend", ENGINES)
def test_a_stored_run_resumes_to_the_weights_of_a_plain_loop(ranks, release, tmp_path, backend):
    run = shutil.copytree(release / "run", tmp_path / "run")
    result = ranks(2).run(resume, run, backend)[0]

    assert result.stopped_early
    assert result.step == LAST_STEP
    assert result.steps_trained == LAST_STEP - program.STOP_STEP
    assert distance(loaded(result.checkpoint), plain_loop(release, LAST_STEP)) < 1e-5
    assert "warning" not in ranks(2).output.lower()

    rows = whole_rows(run)
    assert [row["step"] for row in rows] == list(range(1, LAST_STEP + 1))
    assert rows[: program.STOP_STEP] == whole_rows(release / "run")
    assert rows[-1]["total/examples"] == sum(map(len, json.loads((release / "order.json").read_text())))

    assert json.loads((run / "best.json").read_text()) == json.loads((release / "run/best.json").read_text())
    best = run / f"checkpoints/step-{program.BEST_STEP:08d}"
    assert distance(loaded(best), plain_loop(release, program.BEST_STEP)) < 1e-5
