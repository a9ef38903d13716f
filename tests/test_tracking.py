"""Metrics, trackers and the report."""

import csv
import json
import math
import os
import re
import signal
import time
from html.parser import HTMLParser
from unittest.mock import patch

import pytest
import torch

import jobs
import scaletrain as st
from harness import Augmented, rows, train_job, whole_rows
from scaletrain.cli import main
from scaletrain.data import batches
from scaletrain.distributed.device import core_quota
from scaletrain.reporting.console import Progress
from scaletrain.reporting.sinks.csv import CsvTracker
from scaletrain.reporting.sinks.wandb_file import logged_steps
from toy import Toy, examples, train, variant

ODD = '=1+1 <script>alert("x")</script> $\\frac$ &amp;'


class Sampling(Toy):
    dies_at = None

    def data(self):
        return super().data() | {ODD: super().data()["val"]}

    def train_step(self, step):
        if step.index == self.dies_at:
            time.sleep(1)  # step 6 is on its way to the trackers
            os.kill(os.getpid(), signal.SIGKILL)
        super().train_step(step)

    def evaluate(self, ev):
        super().evaluate(ev)
        ev.images("picture", torch.rand(2, 3, 8, 8))
        ev.text("words", ODD)


class Dying(Sampling):
    dies_at = 6


def test_running_losses_totals_and_memory(ranks, tmp_path):
    job = jobs.LanguageModel()
    for size, backend, stop in ((2, "fsdp", 3), (3, "zero2", 6)):
        ranks(size).run(train_job, job, tmp_path, backend, stop_at_step=stop, log={"every_steps": 2})
    losses, last = [row["net/loss"] for row in jobs.plain_loop(job)[1]], whole_rows(tmp_path)[-1]
    fading = [0.98 ** (5 - step) for step in range(6)]
    assert last["net/loss_running"] == pytest.approx(sum(map(float.__mul__, fading, losses)) / sum(fading), rel=1e-5)
    seen = job.examples() + job.examples()[:14]
    assert (last["total/examples"], last["total/tokens"]) == (len(seen), sum(len(tokens) - 1 for tokens in seen))
    assert last["speed/examples_per_second"] == pytest.approx(7 / last["speed/step_seconds"])
    assert 1e8 < last["memory/process_rss_bytes"] <= last["memory/process_peak_bytes"]
    assert {"speed/tokens_per_second", "time/data_wait_seconds", "time/remaining_seconds"} <= last.keys()
    assert "Memory of the worst rank" in ranks(3).output and "RSS" in ranks(3).output


def test_a_kill_between_saves_loses_and_doubles_no_step_in_any_tracker(ranks, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"steps": 9, "checkpoint": {"every_steps": 5, "background": False}, "eval": {"every_steps": 4}}
    settings["log"] = {"every_steps": 1, "trackers": ["wandb", "tensorboard", "csv"], "wandb": {"project": "test"}}
    assert "died" in str(ranks(1).attempt(train, tmp_path, Dying, **settings)[0].error)
    ranks(1).run(train, tmp_path, Sampling, **settings)
    assert "at step 5" in ranks(1).output and "failed" not in ranks(1).output

    files = sorted(tmp_path.glob("wandb/offline-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    assert [step for file in files for step in logged_steps(file)] == list(range(1, 10))
    assert b"micro_batch_size" in files[1].read_bytes() and list(files[1].parent.rglob("*.png"))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    expected = [(row["step"], pytest.approx(row["net/loss"])) for row in rows(tmp_path)]
    assert [(event.step, event.value) for event in events.Scalars("net/loss")] == expected
    assert events.Tags()["images"] == ["samples/picture"]
    with (tmp_path / "metrics.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    assert [(int(row["step"]), float(row["net/loss"])) for row in table] == expected
    assert [bool(row[f"'{ODD}/loss"]) for row in table] == [step in (4, 8, 9) for step in range(1, 10)]


def test_a_failing_tracker_warns_once_and_training_goes_on(tmp_path, capsys, monkeypatch):
    (tmp_path / "metrics.csv").mkdir()
    (tmp_path / "tensorboard").write_text("in the way")
    assert train(tmp_path, log={"every_steps": 1, "trackers": ["csv", "TensorBoard"]}).step == 6
    errors = capsys.readouterr().err
    assert errors.count("The tracker csv failed") == errors.count("The tracker tensorboard failed") == 1


def test_csv_grows_columns(tmp_path):
    tracker = CsvTracker(tmp_path / "m.csv")
    for step, values in enumerate([{"a": 1}, {'b,"\n': 2}, {"a": 3}]):
        tracker.log(values, step)
    with tracker.tracker.open(newline="") as file:
        assert list(csv.reader(file)) == [["step", "a", 'b,"\n'], ["0", "1", ""], ["1", "", "2"], ["2", "3", ""]]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_report_is_self_contained_and_keeps_text_as_text(tmp_path, capsys):
    first, second = tmp_path / "<b>first", tmp_path / "second"
    for stop, precision in ((2, "fp32"), (6, "bf16")):
        train(first, Sampling, stop_at_step=stop, precision=precision)
    train(second)
    with (second / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "net/loss": null}\n{"step": 8, "net/lo')
    assert main(["report", str(first), str(second), "-o", str(tmp_path / "page.html")]) == 0
    page = Page((tmp_path / "page.html").read_text())
    assert not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    images = {own["alt"]: own["src"] for tag, own in page.tags if tag == "img"}
    assert all(source.startswith("data:image/") for source in images.values())
    assert {
        "net/loss",
        f"{ODD}/loss",
        "speed/examples_per_second",
        "memory/process_rss_bytes",
        "picture",
    } <= images.keys()
    assert page.text.count(ODD) >= 3 and "ddp on 1 rank(s), bf16" in page.text and "<b>first" in page.text
    assert main(["report", str(tmp_path)]) == 2 and "holds no metrics.jsonl" in capsys.readouterr().err


def test_the_reports_charts_have_titles_and_a_smoothed_loss_that_keeps_up(tmp_path, monkeypatch):
    def trend(step):
        return 2.5 + 3 * math.exp(-step / 15)

    with (tmp_path / "metrics.jsonl").open("w") as file:
        for step in range(1, 301):
            row = {"step": step, "net/loss": trend(step) + 0.1 * (-1) ** step, "net/grad_norm": 1, "net/top_1": 1}
            print(json.dumps(row | {"val/loss": 1, "speed/step_seconds": 1, "net/loss_running": 9}), file=file)
    drawn = []
    monkeypatch.setattr("scaletrain.reporting.report.page.chart", lambda lines, marks, unit: drawn.append(lines) or b"")
    assert main(["report", str(tmp_path)]) == 0
    text = (tmp_path / "report.html").read_text()
    titles = [Page(caption).text for caption in re.findall("<figcaption>(.*?)</figcaption>", text)]
    assert titles == ["Training loss", "Validation loss", "Gradient norm", "Training top_1", "Time per step"]
    _, smooth = drawn[0]
    errors = [abs(value - trend(step)) for step, value in zip(smooth.steps, smooth.values, strict=True)]
    assert len(errors) == 300 and max(errors[4:]) < 0.06


def test_init_writes_a_project_that_trains(tmp_path, monkeypatch, capsys):
    folder = tmp_path / "my project"
    assert main(["init", str(folder)]) == 0
    monkeypatch.chdir(folder)
    monkeypatch.setattr("scaletrain.trainer.assembly.default_workers", lambda device, cores: 4)
    with patch.object(batches, "seed_all") as seeding:
        assert st.train(["config.json", {"steps": 60}]).metrics["val/accuracy"] > 0.8
    # Workers, or a seed for each of the examples that it trains on, would make it wait for data.
    assert " 0 loader workers" in capsys.readouterr().out and seeding.call_count < 60 * 64 / 10
    assert "#SBATCH --requeue" in (folder / "train.sbatch").read_text()
    (folder / "config.json").write_text(json.dumps("mine"))
    assert main(["init", str(folder)]) == 2 and (folder / "config.json").read_text() == '"mine"'


@pytest.mark.parametrize(
    "data",
    [
        st.Data(examples(8), collate=torch.utils.data.default_collate),
        st.Data([own | {"image": torch.zeros(3, 224, 224)} for own in examples(8)]),
        st.Data(Augmented(examples(8))),
    ],
    ids=["collated", "large", "of a class"],
)
def test_other_sets_get_workers_by_default(tmp_path, monkeypatch, capsys, data):
    monkeypatch.setattr("scaletrain.trainer.assembly.default_workers", lambda device, cores: 1)
    train(tmp_path, variant(data=lambda self: {"train": data}), steps=1, loader={})
    assert " 1 loader workers" in capsys.readouterr().out


def test_a_containers_core_limit(tmp_path):
    for text, cores in (("250000 100000", 2.5), ("max 100000", float("inf"))):
        (tmp_path / "cpu.max").write_text(text)
        assert core_quota(tmp_path) == cores


@pytest.mark.parametrize(("step", "wait", "shown"), [(0.1, 0.05, True), (0.1, 0.005, False), (0.003, 0.0005, False)])
def test_a_wait_for_data_is_mentioned_where_workers_could_save_it(caplog, step, wait, shown):
    row = {"speed/step_seconds": step, "time/data_wait_seconds": wait, "speed/examples_per_second": 1}
    with caplog.at_level("INFO", "scaletrain"):
        Progress(0, 1, speaks=False).show(1, row)
    assert "ms/step" in caplog.text and ("waiting for data" in caplog.text) == shown
