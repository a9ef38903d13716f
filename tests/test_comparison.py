"""A report of several runs: the config keys that differ, beside each run's best figure."""

import json
import re
import shutil
from html import unescape

import pytest

from harness import ROOT, rows
from scaletrain.cli import main
from scaletrain.config.loading import load_config, to_json
from toy import config, train

RELEASED = ROOT / "tests/fixtures/released/41d4f0f/run"


def write_run(folder, metrics=None, **changes):
    """`metrics` holds the values of each metric, from step 1 on."""
    folder.mkdir(parents=True)
    metrics = {"val/loss": [1.0]} if metrics is None else metrics
    (folder / "config.json").write_text(json.dumps(to_json(load_config(config(folder, **changes)))))
    (folder / "starts.jsonl").write_text('{"step": 0}\n')
    lines = [dict(zip(metrics, values, strict=True)) for values in zip(*metrics.values(), strict=True)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps({"step": i + 1} | v) + "\n" for i, v in enumerate(lines)))
    return folder


@pytest.fixture
def compared(tmp_path, monkeypatch):
    """The page's first table, as a dict of cells for each run."""
    monkeypatch.setattr("scaletrain.reporting.report.page.chart", lambda *_: b"")

    def compare(*folders):
        assert main(["report", *map(str, folders), "-o", str(tmp_path / "page.html")]) == 0
        html = re.search("<table>(.*?)</table>", (tmp_path / "page.html").read_text(), re.DOTALL)[1]
        table = []
        for row in re.findall("<tr>(.*?)</tr>", html, re.DOTALL):
            cells = re.findall("<t[hd]>(.*?)</t[hd]>", row, re.DOTALL)
            table.append([unescape(re.sub("<.*?>|&#9632;</span> ", "", cell)) for cell in cells])
        if "at step" not in table[0]:
            table = list(zip(*table, strict=True))
        return {row[0]: dict(zip(table[0][1:], row[1:], strict=True)) for row in table[1:]}

    return compare


def test_trained_runs_of_one_name_are_ranked_beside_what_differs(tmp_path, compared, capsys):
    expected = {}
    for name, rate in (("slow/run", 0.001), ("fast/run", 0.05)):
        train(tmp_path / name, optimizer={"lr": rate}, eval={"every_steps": 2})
        loss, step = min((row["val/loss"], row["step"]) for row in rows(tmp_path / name) if "val/loss" in row)
        expected[name] = {"lowest val/loss": f"{loss:.5g}", "at step": str(step), "optimizer.lr": str(rate)}
    capsys.readouterr()
    table = compared(tmp_path / "slow/run", tmp_path / "fast/run", tmp_path / "fast/../slow/run")
    assert table == expected and list(table) == ["fast/run", "slow/run"]
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert printed[1:3] == [[name, *cells.values()] for name, cells in table.items()]


def test_the_metric_that_a_run_is_judged_by(tmp_path, compared):
    both = {"val/loss": [3, 1, 2], "val/accuracy": [0.9, 0.2, None]}
    training = {"net/loss": [0.1, 5], "net/grad_norm": [1, 1], "net/loss_running": [4, 3]}
    best = {"best": {"metric": "val/accuracy", "mode": "max"}}
    table = compared(
        write_run(tmp_path / "empty", {}),
        write_run(tmp_path / "nan", training | {"val/loss": [None, None]}),
        write_run(tmp_path / "best", both, checkpoint=best, early_stopping="val/loss", eval={"every_steps": 1}),
        write_run(tmp_path / "stopping", both, early_stopping="val/loss", eval={"every_steps": 1}),
        write_run(tmp_path / "borrows", both | {"val/accuracy": [0.1, 0.95, 0.3]}),
        write_run(tmp_path / "other set", training | {"test/loss": [7, 8]}),
        write_run(tmp_path / "unevaluated", training),
    )
    assert [(name, row["judged by"], row["best"], row["at step"]) for name, row in table.items()] == [
        ("stopping", "lowest val/loss", "1", "2"),
        ("borrows", "highest val/accuracy", "0.95", "2"),
        ("best", "highest val/accuracy", "0.9", "1"),
        ("other set", "lowest test/loss", "7", "1"),
        ("unevaluated", "lowest net/loss_running", "3", "2"),
        ("empty", "-", "no finite value", "-"),
        ("nan", "lowest val/loss", "no finite value", "-"),
    ]


def test_nested_keys_lists_and_values_that_look_alike(tmp_path, compared):
    def run(name, rate, arguments, **changes):
        optimizer = {"lr": 0.1, "betas": [0.9, rate], "groups": [{"match": "*", "lr": rate}]}
        return write_run(tmp_path / name, optimizer=optimizer, task_args=arguments, **changes)

    first = run("a", 0.123456789, {"same": 1, "flag": 1, "id": 7, "close": 0.100001, "none": None})
    second = run("b", 0.5, {"same": 1.0, "flag": True, "id": "7", "close": 0.100002}, weights={"net": "w.pt"})
    table = compared(first, second)
    differing = {key: (value, table["b"][key]) for key, value in list(table["a"].items())[2:]}
    assert differing.pop("weights.net.path") == ("-", "w.pt")
    assert {key: values for key, values in differing.items() if not key.startswith("weights.net.")} == {
        "task_args.flag": ("1", "true"),
        "task_args.id": ("7", '"7"'),
        "task_args.close": ("0.100001", "0.100002"),
        "task_args.none": ("null", "-"),
        "optimizer.groups.0.lr": ("0.1235", "0.5"),
        "optimizer.betas": ("[0.9, 0.123456789]", "[0.9, 0.5]"),
    }


def test_keys_that_a_released_run_lacks_are_no_difference(tmp_path, compared):
    for name in ("old", "new", "damaged"):
        shutil.copytree(RELEASED, tmp_path / name)
    today = to_json(load_config(RELEASED / "config.json", ["seed=3"]))
    assert today.keys() > json.loads((RELEASED / "config.json").read_text()).keys()
    (tmp_path / "new/config.json").write_text(json.dumps(today))
    (tmp_path / "damaged/config.json").write_text("{")
    figure = {"lowest val/gap": "0", "at step": "2"}
    assert compared(tmp_path / "old", tmp_path / "new", tmp_path / "damaged") == {
        "old": figure | {"seed": "0"},
        "new": figure | {"seed": "3"},
        "damaged": figure | {"seed": "no config"},
    }


def test_secrets_stay_out_and_text_stays_text(tmp_path, compared, capsys):
    odd = "<script>\x1b[2J\n&amp;"
    folders = []
    for index in range(2):
        arguments = {"hf_token": f"hunter{index}", "data": f"ftp://me:hunter{index}@host/{index}"}
        arguments |= {"eos_token": f"<end{index}>", odd: odd * index}
        log = {"wandb": {"name": str(index), "settings": {"api_key": f"hunter{index}"}}}
        folders.append(write_run(tmp_path / f"<i>{index}", task_args=arguments, log=log))
    assert list(compared(*folders)["<i>1"].items())[2:] == [
        ("task_args.data", "ftp://me:***@host/1"),
        ("task_args.eos_token", "<end1>"),
        (f"task_args.{odd}", odd),
    ]
    page, printed = (tmp_path / "page.html").read_text(), capsys.readouterr().out
    assert "hunter" not in page + printed and "<script" not in page and "<i>" not in page
    assert "\x1b" not in printed and len(printed.splitlines()) == 4


def test_thirty_runs_go_down_the_page_in_colours_of_their_own(tmp_path, compared):
    folders = [write_run(tmp_path / str(seed), {"val/loss": [30 - seed]}, seed=seed) for seed in range(30)]
    assert [row["seed"] for row in compared(*folders).values()] == [str(seed) for seed in reversed(range(30))]
    page = (tmp_path / "page.html").read_text()
    assert len(set(re.findall('style="color:(#.{6})"', page))) == 30
    assert max(row.count("<td>") for row in page.split("<tr>")) == 4
