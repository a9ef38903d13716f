"""Evaluation, what follows from it, and the moving average."""

import json
import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from thinning import thinned
from torch import nn
from torch.utils.data import default_collate

import jobs
import scaletrain as st
from harness import checkpoints, distance, initial, rows, train_job, weights
from ranks import BACKENDS, ENGINES
from scaletrain.cli import main
from toy import Toy, config, examples, network, train, variant


class Collecting(Toy):
    def data(self):
        ragged = st.Data(examples(5, seed=2), length=lambda index: index * 3 % 5)
        return super().data() | {"test": ragged}

    def evaluate(self, ev):
        super().evaluate(ev)

        def per_example(batch, ctx):
            indices = batch["index"].tolist()
            return {"logits": ctx.models["net"](batch["x"]), "pair": (indices, [torch.ones(i) for i in indices])}

        self.collected = {name: ev.collect(name, per_example) for name in ev.sets}
        ev.text("note", ["one", "two"])


def collected(folder, backend):
    return train(folder, task := Collecting(), backend=backend, steps=2, eval={"batch_size": 2}).metrics, task.collected


@pytest.mark.parametrize(("size", "backend"), [(1, "ddp"), (2, "zero2"), (3, "fsdp"), (3, "zero3")])
def test_collect_gives_each_example_once_in_order_on_every_rank(ranks, tmp_path, size, backend):
    everyone = ranks(size).run(listed, tmp_path, backend)
    st.load_weights(net := network(), tmp_path)
    for metrics, sets in everyone:
        for name, batch in {"val": default_collate(examples(11, 1)), "test": default_collate(examples(5, 2))}.items():
            logits, indices, lengths = sets[name]
            torch.testing.assert_close(torch.tensor(logits), net(batch["x"]))
            assert indices == lengths == batch["index"].tolist()
            assert metrics[f"{name}/loss"] == pytest.approx(
                F.cross_entropy(net(batch["x"]), batch["y"]).item(), rel=1e-5
            )
    assert (tmp_path / "samples/note-00000002.txt").read_text().split() == ["one", "-----", "two"]


def listed(folder, backend):
    metrics, sets = collected(folder, backend)
    return metrics, {k: (v["logits"].tolist(), v["pair"][0], [len(t) for t in v["pair"][1]]) for k, v in sets.items()}


def test_collect_names_a_result_without_rows(tmp_path):
    with pytest.raises(st.UsageError, match="a row for each"):
        train(tmp_path, variant(evaluate=lambda self, ev: ev.collect("val", self.loss)))


def test_when_it_evaluates(tmp_path):
    settings = {"steps": 8, "eval": {"at_start": True, "every_epochs": 2, "every_steps": 5}}
    for stop in (6, 8):
        train(tmp_path, stop_at_step=stop, log={"every_steps": 100, "first_steps": 2}, **settings)
    evaluated = {0: True, 1: False, 2: False, 5: True, 6: True, 8: True}
    assert [(row["step"], "val/loss" in row) for row in rows(tmp_path)] == list(evaluated.items())


class Seeing(Toy):
    def data(self):
        self.seen = {True: set(), False: set()}
        return {"train": st.Data(examples(20), length=lambda index: index)}

    def loss(self, batch, ctx):
        self.seen[ctx.models["net"].training].update(batch["index"].tolist())
        return super().loss(batch, ctx)


def test_validation_split_is_seeded_and_disjoint(tmp_path):
    held = []
    for turn, (seed, split) in enumerate([(0, 0.25), (0, 5), (1, 0.25)]):
        train(tmp_path / str(turn), task := Seeing(), seed=seed, validation_split=split)
        assert len(task.seen[False]) == 5 and sorted([*task.seen[True], *task.seen[False]]) == list(range(20))
        held.append(task.seen[False])
    assert held[0] == held[1] != held[2]
    with pytest.raises(st.UsageError, match='already has a set "val"'):
        train(tmp_path / "both", validation_split=0.1)


class Generating(Toy):
    def models(self):
        return {"net": lambda: nn.Sequential(nn.Linear(4, 7), jobs.Block(7), jobs.Block(7), nn.Linear(7, 3))}

    def evaluate(self, ev):
        for _ in range(3 * dist.get_rank()):  # one rank goes on for longer, and the other not at all
            ev.models["net"](torch.ones(1, 4, device=ev.device))
        super().evaluate(ev)


@pytest.mark.parametrize(
    "backend", thinned(["fsdp", "fsdp-offload", "zero3", "zero3-offload"], ["fsdp", "zero3-offload"])
)
def test_ranks_may_generate_for_different_lengths_and_training_is_unchanged(ranks, tmp_path, backend):
    settings = {"backend": backend, "optimizer": {"type": "SGD", "lr": 0.1}, "ema": 0.5, "steps": 5}
    ranks(2).run(train, tmp_path / "often", Generating, eval={"at_start": True, "every_steps": 2}, **settings)
    ranks(2).run(train, tmp_path / "once", Generating, **settings)
    assert distance(weights(tmp_path / "often"), weights(tmp_path / "once")) == 0
    assert rows(tmp_path / "often")[-1] == rows(tmp_path / "once")[-1]


def test_uneven_generation_on_sharded_weights_names_the_fix(ranks, tmp_path):
    outcomes = ranks(2).attempt(train, tmp_path, Generating, backend="fsdp", eval={"whole_weights": False})
    ranks(2).stop()
    assert "eval.whole_weights" in str(outcomes[0].error)


SCORES = [5, 4, 4.5, 3, 2.95, 3.5, 3.6, 3.7, 1, 1, 1, 1]  # by step, from 1


class Scored(Toy):
    def evaluate(self, ev):
        ev.log(loss=SCORES[ev.step - 1], gain=-SCORES[ev.step - 1])


WATCHING = {
    "steps": 12,
    "eval": {"every_steps": 1},
    "early_stopping": {"metric": "val/gain", "mode": "max", "patience": 4, "min_delta": 0.1},
    "optimizer": {"lr": 0.05, "schedule": {"type": "plateau", "patience": 1, "gamma": 0.5, "min_delta": 0.1}},
}


@pytest.mark.parametrize("saving", [{}, {"every_steps": 1}], ids=["saved-after", "saved-before"])
def test_early_stopping_the_best_step_and_a_plateau_survive_a_resume_at_every_step(tmp_path, saving):
    settings = WATCHING | {"checkpoint": {"keep": 1, "mirror": str(tmp_path / "mirror")} | saving}
    for stop in range(1, 11):
        result = train(tmp_path / "run", Scored, stop_at_step=stop, **settings)
    assert (result.step, result.stopped_early) == (8, True)
    assert checkpoints(tmp_path / "run") == ["step-00000005", "step-00000008"]
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], 0.05), []
    plain = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=1, threshold=0.1, threshold_mode="abs"
    )
    for score in SCORES[:8]:
        expected.append(optimizer.param_groups[0]["lr"])
        plain.step(score)
    assert [row["net/lr"] for row in rows(tmp_path / "run")] == expected and len(set(expected)) == 2

    shutil.rmtree(tmp_path / "run")
    assert train(tmp_path / "run", Scored, **settings).step == 8
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--best"]) == 0
    train(tmp_path / "five", Scored, stop_at_step=5, **WATCHING)
    exported = {f"net/{name}": value for name, value in load_file(tmp_path / "out/net/model.safetensors").items()}
    assert distance(exported, weights(tmp_path / "five")) == 0
    patient = settings | {"early_stopping": WATCHING["early_stopping"] | {"patience": 9}}
    assert train(tmp_path / "run", Scored, **patient).step == 12
    assert checkpoints(tmp_path / "run") == ["step-00000009", "step-00000012"]


def test_early_stopping_moves_between_backends(ranks, tmp_path):
    for size, backend, stop in ((2, "fsdp", 3), (3, "zero3", 6), (2, "zero2", 12)):
        results = ranks(size).run(train, tmp_path, Scored, backend=backend, stop_at_step=stop, **WATCHING)
    assert {result.step for result in results} == {8} and json.loads((tmp_path / "best.json").read_text())["step"] == 5


def test_a_misspelt_metric_is_named_and_costs_no_training(tmp_path):
    with pytest.raises(st.UsageError, match="Did you mean 'val/loss'"):
        train(tmp_path, eval={"every_steps": 2}, early_stopping="val/los")
    assert checkpoints(tmp_path) == ["step-00000002"]
    with pytest.raises(st.UsageError, match="needs regular evaluations"):
        train(tmp_path, early_stopping="val/loss")


@pytest.mark.parametrize("backend", thinned(BACKENDS, BACKENDS[1::2]))
def test_ema_equals_the_plain_average_and_moves_between_backends(ranks, tmp_path, backend):
    job, expected = jobs.LanguageModel(), initial(jobs.LanguageModel())
    for step in range(1, 4):
        trained = jobs.plain_loop(job, steps=step)[0]
        expected = {name: 0.7 * mean + 0.3 * trained[name] for name, mean in expected.items()}
    ranks(2).run(train_job, job, tmp_path, backend, ema=0.7, stop_at_step=2)
    ranks(2).run(train_job, job, tmp_path, BACKENDS[BACKENDS.index(backend) - 3], ema=0.7, stop_at_step=3)
    assert main(["export", str(tmp_path), str(tmp_path / "out"), "--ema"]) == 0
    exported = {f"net/{name}": value for name, value in load_file(tmp_path / "out/net/model.safetensors").items()}
    assert distance(exported, expected) < 1e-6 < 0.01 < distance(expected, trained)
    assert distance(weights(tmp_path), trained) < 1e-5


@pytest.mark.parametrize("backend", thinned(ENGINES, ["ddp", "zero3"]))
def test_evaluation_uses_the_ema_and_runs_alone(ranks, tmp_path, backend):
    logged = ranks(2).run(train, tmp_path, backend=backend, ema=0.9)[0].metrics["val/loss"]
    before, batch = rows(tmp_path), default_collate(examples(11, 1))
    for ema in (True, False):
        st.load_weights(net := network(), tmp_path, ema=ema)
        expected = pytest.approx(F.cross_entropy(net(batch["x"]), batch["y"]).item(), rel=1e-5)
        alone = config(tmp_path, backend=backend, ema={"evaluate": ema})
        assert ranks(3).run(st.evaluate, alone)[0]["val/loss"] == expected and (logged == expected) == ema
    assert rows(tmp_path) == before


def test_the_eval_command(tmp_path, capsys):
    (file := tmp_path / "job.json").write_text(json.dumps(config(tmp_path / "run")))
    assert main(["eval", str(file)]) == 2 and not (tmp_path / "run").exists()
    logged = train(tmp_path / "run").metrics
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--ema"]) == 2
    assert main(["eval", str(file), "--best"]) == 2
    for options, step in (([], 6), (["--set=output_dir=absent", f"--set=weights.net={tmp_path / 'run'}"], 0)):
        capsys.readouterr()
        assert main(["eval", str(file), "--json", *options]) == 0
        assert json.loads(capsys.readouterr().out) == {key: logged[key] for key in ("val/loss", "val/accuracy")} | {
            "step": step
        }


class Convolution(jobs.Regression):
    optimizer = {"type": "AdamW", "lr": 0.01, "eps": 1e-4}  # noqa: RUF012

    def modules(self):
        return {"net": nn.Sequential(nn.Conv2d(5, 3, 2), nn.Conv2d(3, 5, 2))}

    def examples(self):
        return [own | {"z": torch.outer(own["z"], torch.arange(9.0)).sin().view(5, 3, 3)} for own in super().examples()]

    def loss(self, models, batch, cache):
        self.__class__.layout = batch["z"].is_contiguous(memory_format=torch.channels_last)
        return F.mse_loss(models["net"](batch["z"]).flatten(1), batch["x"])


def in_channels_last(folder, backend, stop):
    train_job(Convolution(), folder, backend, channels_last=True, stop_at_step=stop, ema=0.5)
    return Convolution.layout


def test_channels_last_changes_no_result(ranks, tmp_path):
    for stop, backend in enumerate(["ddp", "ddp-zero1", "fsdp", "ddp", "zero2", "zero3"], 1):
        assert all(ranks(2).run(in_channels_last, tmp_path, backend, stop))
    assert distance(weights(tmp_path), jobs.plain_loop(Convolution())[0]) < 1e-5


class Signalled(Toy):
    def loss(self, batch, ctx):
        if ctx.step == 2 and not ctx.models["net"].training and dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return super().loss(batch, ctx)


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_a_signal_cuts_an_evaluation_short_and_the_next_start_makes_up_for_it(ranks, tmp_path, backend):
    settings = {"backend": backend, "ema": 0.5, "eval": {"every_steps": 2}}
    result = ranks(2).run(train, tmp_path / "run", Signalled, **settings)[1]
    assert (result.step, result.interrupted, "val/loss" in result.metrics) == (2, "SIGTERM", False)
    for name in ("run", "whole"):
        ranks(2).run(train, tmp_path / name, **settings)
    assert rows(tmp_path / "run") == [pytest.approx(row, rel=1e-9) for row in rows(tmp_path / "whole")]


def test_the_best_step_may_be_the_one_resumed_from_another_run(tmp_path):
    settings = {"eval": {"every_steps": 1}, "checkpoint": {"best": "val/loss", "keep": 1}}
    train(tmp_path / "first", Scored, steps=5, **settings)
    train(tmp_path / "second", Scored, steps=8, resume_from=tmp_path / "first", **settings)
    assert checkpoints(tmp_path / "second") == ["step-00000005", "step-00000008"]


def test_a_logged_value_with_the_name_of_the_mean_is_kept_beside_it(tmp_path, capsys):
    class Colliding(Toy):
        def evaluate(self, ev):
            ev.mean("val", lambda batch, ctx: ctx.log(score=7) or torch.tensor(2.0), name="score")

    metrics = train(tmp_path, Colliding, steps=1).metrics
    assert (metrics["val/score"], metrics["val/score_logged"]) == (2, 7)
    assert capsys.readouterr().err.count("is kept as 'score_logged'") == 1
