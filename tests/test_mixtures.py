"""Training on a mixture or with weights: the same examples, weights and metrics on any layout and across a resume."""

import json
import random
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from thinning import diagonal, thinned
from torch import nn
from torch.utils.data import default_collate

import scaletrain as st
from harness import distance, rows, weights
from ranks import BACKENDS, ENGINES
from scaletrain.reporting.report.page import page
from scaletrain.reporting.report.runs import read_runs
from toy import config, network

SIZES = {"web": 13, "code": 5, "rare": 2}
WEIGHTS = {"web": 12, "code": 7, "rare": 1}
NAMES = list(SIZES)
SGD = {"type": "SGD", "lr": 0.1}


def source(name):
    """An example has one to three tokens."""
    number = NAMES.index(name)
    inputs = torch.randn(SIZES[name], 3, 4, generator=torch.Generator().manual_seed(number))
    examples = []
    for index, x in enumerate(inputs):
        y = x[:, :3].argmax(1).masked_fill(torch.arange(3) > index % 3, -100)
        examples.append({"x": x, "y": y, "source": number, "index": index})
    return examples


def started_network():
    torch.manual_seed(0)
    return network()


def token_loss(net, batch):
    return F.cross_entropy(net(batch["x"]).flatten(0, 1), batch["y"].flatten())


def size_loss(net, batch):
    return net(batch["x"]).square().mean()


class Mixed(st.Task):
    """It notes which examples each step has, and which sources each micro-batch."""

    def __init__(self, weights=WEIGHTS, loss_by_source=None, lengths=False, pack=False):
        self.weights, self.loss_by_source, self.lengths, self.pack = weights, loss_by_source, lengths, pack
        self.seen, self.micro_batches = [], []

    def models(self):
        return {"net": started_network}

    def sources(self):
        return {name: source(name) for name in SIZES}

    def data(self):
        mixture = st.Mixture(self.sources(), self.weights, loss_by_source=self.loss_by_source)
        if not self.lengths:
            return {"train": mixture, "val": mixture}
        data = st.Data(
            mixture, collate=default_collate, length=lambda index: 1 + mixture.locate(index)[1] % 3, pack=self.pack
        )
        return {"train": data, "val": data}

    def count(self, batch):
        return (batch["y"] != -100).sum()

    def loss(self, batch, ctx):
        self.note(batch, ctx)
        return token_loss(ctx.models["net"], batch)

    def note(self, batch, ctx):
        if torch.is_grad_enabled() and not ctx.filler:
            pairs = zip(batch["source"].tolist(), batch["index"].tolist(), strict=True)
            self.seen += [(ctx.step, NAMES[number], index) for number, index in pairs]
            self.micro_batches.append(set(batch["source"].tolist()))


class WithTerms(Mixed):
    def count(self, batch):
        return {"tokens": super().count(batch)}

    def loss(self, batch, ctx):
        return {"tokens": super().loss(batch, ctx), "size": size_loss(ctx.models["net"], batch)}


def run(folder, task, **changes):
    st.train(config(folder, **{"optimizer": SGD} | changes), task)
    return task.seen


def run_on(group, folder, task, **changes):
    return sorted(example for seen in group.run(run, folder, task, **changes) for example in seen)


def plain(seen, terms=False):
    """The weights and the metrics of a plain loop over the examples that were `seen`."""
    net, data = started_network(), {name: source(name) for name in SIZES}
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    drawn, running, figures = Counter(), {}, []

    def loss_of(examples):
        batch = default_collate(examples)
        return token_loss(net, batch) + terms * size_loss(net, batch)

    for step in sorted({step for step, _, _ in seen}):
        batch = [(name, data[name][index]) for own, name, index in seen if own == step]
        drawn.update(name for name, _ in batch)
        row = {}
        for name in SIZES:
            row[f"mixture/{name}/share"] = drawn[name] / drawn.total()
            row[f"mixture/{name}/passes"] = drawn[name] / SIZES[name]
            own = [example for own, example in batch if own == name]
            if own:
                loss = row[f"net/loss/{name}"] = loss_of(own).item()
                tokens = sum(1 + example["index"] % 3 for example in own)
                count, total = running.get(name, (0, 0))
                running[name] = (0.98 * count + tokens, 0.98 * total + tokens * loss)
        if not terms:
            row |= {f"net/loss_running/{name}": total / count for name, (count, total) in running.items()}
        optimizer.zero_grad()
        loss = loss_of([example for _, example in batch])
        loss.backward()
        optimizer.step()
        figures.append(row | {"net/loss": loss.item()})
    figures[-1] |= {f"val/loss/{name}": loss_of(data[name]).item() for name in SIZES}
    figures[-1]["val/loss"] = loss_of([example for own in data.values() for example in own]).item()
    return {f"net/{name}": value for name, value in net.state_dict().items()}, figures


def assert_as_plain(folder, seen, terms=False):
    expected_weights, expected_rows = plain(seen, terms)
    assert distance(weights(folder), expected_weights) < 1e-6
    for row, expected in zip(rows(folder), expected_rows, strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-5)
        assert {name for name in row if name.startswith("net/loss/")} <= expected.keys()


CUTS = {
    "by size": ({}, {}),
    "left to us": ({}, {"micro_batch_size": None}),
    "by length": ({"lengths": True}, {"micro_batch_size": None, "micro_batch_tokens": 6}),
    "packed": ({"lengths": True, "pack": True}, {}),
    "packed to a budget": ({"lengths": True, "pack": True}, {"micro_batch_size": None, "micro_batch_tokens": 6}),
    "with workers": ({}, {"loader": {"workers": 2}}),
}


@pytest.mark.parametrize("cut", CUTS)
def test_however_it_is_cut_the_training_and_each_sources_figures_are_a_plain_loops(tmp_path, cut):
    options, settings = CUTS[cut]
    task = Mixed(**options)
    seen = run(tmp_path / "cut", task, **settings)
    assert_as_plain(tmp_path / "cut", seen)
    assert Counter(name for _, name, _ in seen) == {"web": 24, "code": 14, "rare": 2}  # two epochs of 8 + 8 + 4
    assert all(len(sources) == 1 for sources in task.micro_batches)
    assert sorted(seen) == sorted(run(tmp_path / "usual", Mixed()))


def test_a_sources_loss_is_the_sum_of_its_terms_means(tmp_path):
    assert_as_plain(tmp_path, run(tmp_path, WithTerms()), terms=True)


USUAL_MOVES = list(zip(ENGINES, ["by size", "left to us", "packed to a budget", "by length"], strict=True))
MOVES = dict.fromkeys([*USUAL_MOVES, *diagonal(BACKENDS, list(CUTS))])


@pytest.mark.parametrize(("backend", "cut"), thinned(MOVES, USUAL_MOVES))
def test_a_run_that_is_moved_to_another_backend_sees_the_same_examples(tmp_path, ranks, backend, cut):
    options, settings = CUTS[cut]
    moved = tmp_path / "moved"
    seen = run(moved, Mixed(), stop_at_step=2)
    seen += run_on(ranks(2), moved, Mixed(**options), backend=backend, stop_at_step=5, **settings)
    seen += run(moved, Mixed(), seed=9)
    assert sorted(seen) == sorted(run(tmp_path / "whole", Mixed()))
    assert_as_plain(moved, seen)


class Crash(Mixed):
    def loss(self, batch, ctx):
        if ctx.step == 3:
            raise RuntimeError("the node fails")
        return super().loss(batch, ctx)


def test_a_rare_source_shows_in_the_next_row_even_across_a_crash(tmp_path):
    settings = {"steps": 4, "log": {"every_steps": 4, "first_steps": 0}, "checkpoint": {"every_steps": 3}}
    with pytest.raises(RuntimeError, match="the node fails"):
        run(tmp_path / "crashed", Crash(), **settings)
    assert all(name != "rare" for _, name, _ in run(tmp_path / "crashed", Mixed(), **settings))
    run(tmp_path / "whole", Mixed(), **settings)
    assert rows(tmp_path / "crashed")[-1] == rows(tmp_path / "whole")[-1]
    assert "net/loss/rare" in rows(tmp_path / "whole")[-1]


def test_a_resume_takes_new_weights_and_says_so(tmp_path, capsys):
    seen = run(tmp_path, Mixed(), stop_at_step=1)
    later = run(tmp_path, Mixed({"web": 1, "code": 0, "rare": 1}))
    assert "was 60% web, 35% code, 5% rare, and is 50% web, 0% code, 50% rare" in capsys.readouterr().err
    assert Counter(name for _, name, _ in later) == {"web": 16, "rare": 16}
    assert len({index for _, name, index in (seen + later) if name == "web"}) == 13
    assert_as_plain(tmp_path, seen + later)


def test_a_rare_sources_loss_can_be_watched_in_steps_that_lack_it(tmp_path):
    seen = run(tmp_path, Mixed(), eval={"every_steps": 3}, checkpoint={"best": {"metric": "net/loss/rare"}})
    assert {step for step, name, _ in seen if name == "rare"} == {1, 4}
    best = json.loads((tmp_path / "best.json").read_text())
    assert best["value"] == rows(tmp_path)[best["step"] - 2]["net/loss/rare"]


class Comparing(Mixed):
    def train_step(self, step):
        step.update("net", self.outputs, batch_loss=lambda outputs, ctx: neighbours_loss(outputs))

    def outputs(self, batch, ctx):
        return ctx.models["net"](batch["x"])


def test_a_batch_loss_gets_the_rows_in_the_order_of_the_draws_however_they_are_cut(tmp_path, capsys):
    run(tmp_path / "apart", Comparing())
    assert capsys.readouterr().out.count("loss_by_source=False") == 1
    run(tmp_path / "whole", Comparing(loss_by_source=False), micro_batch_size=8)
    assert distance(weights(tmp_path / "apart"), weights(tmp_path / "whole")) < 1e-6


class Renamed(Mixed):
    def data(self):
        return {"train": st.Mixture({name.upper(): source(name) for name in SIZES}), "val": source("web")}


class Reshuffled(Mixed):
    def sources(self):
        code = random.Random(dist.get_rank() if dist.is_initialized() and dist.get_world_size() > 1 else 1)
        return super().sources() | {"code": code.sample(source("code"), 5)}


def test_a_resume_with_other_sources_is_refused_but_an_evaluation_is_not(tmp_path):
    run(tmp_path, Mixed(), stop_at_step=1)
    with pytest.raises(st.UsageError, match=r"sources changed: web \(13 examples\), .* -> WEB"):
        run(tmp_path, Renamed())
    with pytest.raises(st.UsageError, match="The source 'code' of the set 'train' has different examples now"):
        run(tmp_path, Reshuffled())
    assert st.evaluate(config(tmp_path, optimizer=SGD), Renamed())["step"] == 1


class Disagreeing(Mixed):
    def data(self):
        if self.weights is None:
            return {"train": st.Data(source("code"), weights=[1, 1, 1, 1, dist.get_rank()])}
        return {"train": st.Mixture(self.sources(), WEIGHTS | {"rare": dist.get_rank()})}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Disagreeing(), "disagree on the weights"),
        (Disagreeing(None), "disagree on the weights"),
        (Reshuffled(), "source 'code' of the set 'train' has different examples on rank 1"),
    ],
)
def test_the_ranks_must_agree(tmp_path, ranks, task, message):
    assert [message in str(outcome.error) for outcome in ranks(2).attempt(run, tmp_path, task)] == [True, True]


class Normalised(Mixed):
    def models(self):
        return {"net": lambda: nn.Sequential(nn.BatchNorm1d(3), network())}


@pytest.mark.parametrize(
    ("task", "separate"),
    [(Mixed(loss_by_source=False), False), (Normalised(), False), (Normalised(loss_by_source=True), True)],
)
def test_micro_batches_mix_the_sources_on_request_and_for_batch_norm(tmp_path, capsys, task, separate):
    run(tmp_path, task, micro_batch_size=None)
    last = rows(tmp_path)[-1]
    assert (len(task.micro_batches) > 6) == ("net/loss/web" in last) == separate
    assert ("x up to 3 accumulated" in capsys.readouterr().out) == separate
    assert last["mixture/web/share"] == 0.6 and "val/loss/rare" in last


class Collecting(Mixed):
    def evaluate(self, ev):
        self.seen = ev.collect("val", lambda batch, ctx: 100 * batch["source"] + batch["index"]).tolist()


def test_an_evaluation_that_is_cut_short_takes_some_of_each_source(tmp_path):
    assert run(tmp_path, Collecting(), steps=1, eval={"max_examples": 7}) == [0, 1, 2, 3, 100, 101, 200]


def test_hugging_face_datasets_are_sources(tmp_path):
    datasets = pytest.importorskip("datasets")

    class FromTables(Mixed):
        def sources(self):
            tables = {name: default_collate(source(name)) for name in SIZES}
            return {name: datasets.Dataset.from_dict(table) for name, table in tables.items()}

    assert_as_plain(tmp_path, run(tmp_path, FromTables()))


class Noisy:
    """Each read is augmented. `fails` says which reads raise, from the index and the noise."""

    def __init__(self, fails):
        self.examples, self.fails = source("code"), fails

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        noise = torch.rand(())
        if self.fails and self.fails(index, noise):
            raise OSError("truncated")
        return self.examples[index] | {"x": self.examples[index]["x"] + noise, "noise": noise}


def unlucky(index, noise):
    return index == 0 and noise < 0.5


def neighbours_loss(outputs):
    """It depends on the rows' order."""
    return (outputs[1:] - 2 * outputs[:-1]).square().mean()


class Repeating(Mixed):
    """Most draws are of example 0."""

    def __init__(self, fails=None, weights=(8, 1, 0, 1, 1), whole_batch=False):
        super().__init__(weights)
        self.fails, self.whole_batch = fails, whole_batch

    def data(self):
        return {"train": st.Data(Noisy(self.fails), weights=self.weights)}

    def train_step(self, step):
        if self.whole_batch:
            step.update("net", self.outputs, batch_loss=self.batch_loss)
        else:
            step.update("net", self.loss)

    def outputs(self, batch, ctx):
        return {"logits": ctx.models["net"](batch["x"]), "index": batch["index"], "noise": batch["noise"]}

    def batch_loss(self, outputs, ctx):
        self.note(outputs, ctx)
        return neighbours_loss(outputs["logits"])

    def note(self, batch, ctx):
        pairs = zip(batch["index"].tolist(), batch["noise"].tolist(), strict=True)
        self.seen += [(ctx.step, index, noise) for index, noise in pairs if not ctx.filler]


def plain_repeating(seen, whole_batch):
    net, examples = started_network(), source("code")
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for step in range(6):
        own = [examples[index] | {"x": examples[index]["x"] + noise} for at, index, noise in seen if at == step]
        batch = default_collate(own)
        optimizer.zero_grad()
        (neighbours_loss(net(batch["x"])) if whole_batch else token_loss(net, batch)).backward()
        optimizer.step()
    return {f"net/{name}": value for name, value in net.state_dict().items()}


@pytest.mark.parametrize(("whole_batch", "fails"), [(False, None), (False, unlucky), (True, None), (True, unlucky)])
def test_an_example_that_comes_twice_counts_twice_with_its_own_noise(tmp_path, ranks, whole_batch, fails):
    loader = {"workers": 0, "skip_limit": int(bool(fails))}
    seen = run(tmp_path / "one", Repeating(fails, whole_batch=whole_batch), micro_batch_size=8, loader=loader)
    assert len({noise for _, _, noise in seen}) == len(seen) == rows(tmp_path / "one")[-1]["total/examples"]
    assert (len(seen) < 30) == bool(fails) and {index for _, index, _ in seen} == {0, 1, 3, 4}

    settings = {"micro_batch_size": 2, "loader": loader | {"workers": 1}}
    run(tmp_path / "two", Repeating(fails, whole_batch=whole_batch), stop_at_step=2, **settings)
    ranks(2).run(run, tmp_path / "two", Repeating(fails, whole_batch=whole_batch), backend="fsdp", **settings)
    for folder in ("one", "two"):
        assert distance(weights(tmp_path / folder), plain_repeating(seen, whole_batch)) < 1e-6


def test_new_weights_of_examples_hold_from_the_resume_with_a_warning(tmp_path, capsys):
    run(tmp_path, Repeating(), stop_at_step=2)
    assert {index for _, index, _ in run(tmp_path, Repeating(weights=[0, 0, 1, 1, 0]), stop_at_step=4)} == {2, 3}
    assert "weights have changed" in capsys.readouterr().err
    assert Counter(index for _, index, _ in run(tmp_path, Repeating(weights=None))) == dict.fromkeys(range(5), 2)
    assert "have none now" in capsys.readouterr().err


class Flawed(Mixed):
    def sources(self):
        code = source("code")
        code[3] = None
        return super().sources() | {"code": code}


def test_a_bad_example_is_named_by_its_source_and_counts_once_towards_the_limit(tmp_path):
    with pytest.raises(st.UsageError, match="Example 3 in the source 'code' of the set 'train' is None"):
        run(tmp_path / "stopped", Flawed())
    seen = run(tmp_path / "skipped", Flawed(), loader={"workers": 0, "skip_limit": 1})
    assert sorted(seen) == sorted(one for one in run(tmp_path / "whole", Mixed()) if one[1:] != ("code", 3))
    assert distance(weights(tmp_path / "skipped"), plain(seen)[0]) < 1e-6


class Split(Mixed):
    def data(self):
        return {"train": st.Mixture(self.sources(), self.weights)}

    def note(self, batch, ctx):
        pairs = zip(batch["source"].tolist(), batch["index"].tolist(), strict=True)
        self.seen += [(torch.is_grad_enabled(), *pair) for pair in pairs]


def test_no_held_out_example_is_ever_trained_on(tmp_path):
    seen = run(tmp_path, Split(), validation_split=0.25, stop_at_step=3)
    seen += run(tmp_path, Split(dict.fromkeys(SIZES, 1)), validation_split=0.25, seed=4)
    trained, held = ({tuple(pair) for training, *pair in seen if training == wanted} for wanted in (True, False))
    assert len(held) == 5 and len(trained) == 15 and not trained & held
    assert {f"val/loss/{name}" for name in SIZES} <= rows(tmp_path)[-1].keys()


def test_the_report_shows_each_source(tmp_path):
    run(tmp_path, Mixed())
    report = page(read_runs([tmp_path]))
    for title in ("Share of web", "Passes over code", "Training loss on rare", "Validation loss on web"):
        assert f">{title}</span></figcaption>" in report
