"""Copies, moves, rewinds, other tasks and other settings: a run deletes and overwrites only what is its own."""

import json
import shutil
import tracemalloc
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem
from test_checkpoints import EVERY_2, contents, flip, steps

import scaletrain as st
from harness import checkpoints, distance, newest, rows, stored, weights
from scaletrain.checkpoint.mirror.mirror import Mirror
from toy import Toy, train, variant

# Written by a release that recorded no descent, with the task Toy. It must never be regenerated.
#   first, second: two runs, at steps 4 and 2, in shared-mirror
#   rewound: went to step 6, back to 2, and on to 3 at another rate, with rewound-mirror
EARLIER = Path(__file__).parent / "fixtures/before-descent"
SLOW = {"optimizer": {"lr": 0.001}}


@pytest.fixture(autouse=True)
def prompt_uploads(monkeypatch):
    """A mirror that falls behind skips checkpoints, and these tests say which ones it holds."""
    submit = Mirror.submit

    def submit_and_wait(mirror, checkpoint, milestone):
        submit(mirror, checkpoint, milestone)
        mirror.finish()

    monkeypatch.setattr(Mirror, "submit", submit_and_wait)


@pytest.fixture
def mirrored(tmp_path):
    return {"every_steps": 1, "keep": 2, "background": False, "mirror": str(tmp_path / "mirror")}


def tensor_files(folder):
    return {path.read_bytes() for path in folder.rglob("*.safetensors")}


def run_id(folder):
    return stored(newest(folder))[0]["run_id"]


def assert_restorable(folder, task=None, /, **settings):
    expected, history, step = weights(folder), rows(folder), steps(folder)[-1]
    shutil.rmtree(folder)
    assert train(folder, task, **settings | {"steps": step}).steps_trained == 0
    assert distance(weights(folder), expected) == 0 and rows(folder) == history


@pytest.mark.parametrize("changes", [SLOW, {}], ids=["another rate", "the same settings"])
def test_a_copy_and_its_original_go_their_own_ways(tmp_path, mirrored, changes):
    a, b = tmp_path / "a", tmp_path / "b"
    train(a, steps=4, checkpoint=mirrored)
    shutil.copytree(a, b)
    before = tensor_files(tmp_path / "mirror")
    train(b, steps=9, checkpoint=mirrored, **changes)
    assert before <= tensor_files(tmp_path / "mirror") and run_id(a) != run_id(b)
    assert train(a, steps=5, checkpoint=mirrored).steps_trained == 1
    assert steps(a) == steps(tmp_path / "mirror") == [4, 5]
    train(tmp_path / "alone", steps=5)
    assert distance(weights(a), weights(tmp_path / "alone")) == 0
    assert_restorable(a, checkpoint=mirrored)
    assert_restorable(b, checkpoint=mirrored, **changes)


def test_a_new_folder_that_starts_from_a_live_runs_mirror_is_a_copy(tmp_path, mirrored):
    a, b = tmp_path / "a", tmp_path / "b"
    train(a, steps=4, checkpoint=mirrored)
    before = tensor_files(tmp_path / "mirror")
    assert train(b, steps=9, checkpoint=mirrored, precision="bf16").steps_trained == 5
    assert before <= tensor_files(tmp_path / "mirror") and run_id(a) != run_id(b)
    assert train(a, steps=5, checkpoint=mirrored).steps_trained == 1


def test_a_copy_that_passed_for_the_run_is_not_fetched_once_it_differs(tmp_path, mirrored, capsys):
    train(tmp_path / "a", steps=2, checkpoint=mirrored)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    original = (tmp_path / "a").rename(tmp_path / "out of sight")
    train(tmp_path / "b", steps=3, checkpoint=mirrored)
    train(tmp_path / "b", steps=6, checkpoint=mirrored, **SLOW)
    theirs = tensor_files(tmp_path / "mirror")
    assert train(original, steps=8, checkpoint=mirrored).steps_trained == 6
    assert "(optimizer.lr: 0.001 -> 0.05). It is not fetched" in capsys.readouterr().err
    assert theirs <= tensor_files(tmp_path / "mirror")
    assert_restorable(original, checkpoint=mirrored)


def test_a_copy_of_a_link_to_the_checkpoints_is_refused(tmp_path):
    for name in ("a", "storage"):
        (tmp_path / name).mkdir()
    (tmp_path / "a/checkpoints").symlink_to(tmp_path / "storage")
    train(tmp_path / "a", steps=2)
    shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=True)
    with pytest.raises(st.UsageError, match="two runs can't share"):
        train(tmp_path / "b")


def test_another_runs_checkpoint_in_the_folder_is_named_and_prunes_nothing(tmp_path, capsys):
    train(tmp_path / "a", steps=2, checkpoint={"keep": 1})
    train(tmp_path / "b", steps=4, checkpoint={"keep": 1}, **SLOW)
    shutil.copytree(tmp_path / "b/checkpoints", tmp_path / "a/checkpoints", dirs_exist_ok=True)
    train(tmp_path / "a", checkpoint={"keep": 1})
    assert "not of the one that saved step 2 here" in capsys.readouterr().err
    assert steps(tmp_path / "a") == [2, 4, 6]


@pytest.mark.parametrize("disk", ["the same", "another"])
def test_a_moved_folder_is_the_same_run(tmp_path, mirrored, disk):
    a, b = tmp_path / "a", tmp_path / "b"
    train(a, steps=3, checkpoint=mirrored)
    identity = run_id(a)
    if disk == "another":
        shutil.copytree(a, b)
        shutil.rmtree(a)
        train(b, checkpoint=mirrored)
    else:
        train(a.rename(b), checkpoint=mirrored, **SLOW)
    assert run_id(b) == identity and steps(b) == steps(tmp_path / "mirror") == [5, 6]


def project(root, name, monkeypatch, code=""):
    (root / name).mkdir()
    (root / name / "task.py").write_text(f"import toy\n\nclass Job(toy.Toy):\n    pass\n{code}")
    monkeypatch.chdir(root / name)


@pytest.mark.parametrize(
    ("code", "changes", "in_sight", "reason"),
    [
        ("", {}, True, "another project"),
        ("", {"seed": 1}, False, "seed: 0 -> 1"),
        ("    note = 1\n", {}, False, "code differs"),
    ],
)
def test_another_project_with_the_same_folder_name(tmp_path, mirrored, monkeypatch, code, changes, in_sight, reason):
    project(tmp_path, "one", monkeypatch)
    train("runs/first", task="task.py:Job", steps=3, checkpoint=mirrored)
    if not in_sight:
        shutil.rmtree("runs")
    before = contents(tmp_path / "mirror")
    project(tmp_path, "two", monkeypatch, code)
    with pytest.raises(st.UsageError, match=f"holds another run.*{reason}"):
        train("runs/first", task="task.py:Job", checkpoint=mirrored, **changes)
    assert contents(tmp_path / "mirror") == before and not contents(tmp_path / "two/runs")


def test_a_fresh_node_may_have_the_project_at_another_path(tmp_path, mirrored, monkeypatch):
    project(tmp_path, "one", monkeypatch)
    train("runs/first", task="task.py:Job", steps=3, checkpoint=mirrored)
    project(tmp_path, "two", monkeypatch)
    shutil.rmtree(tmp_path / "one")
    assert train("runs/first", task="task.py:Job", checkpoint=mirrored).steps_trained == 3
    assert steps(tmp_path / "mirror") == [5, 6]


def test_runs_that_start_together_in_one_mirror_can_all_be_restored(tmp_path, mirrored):
    for seed in (0, 1):
        train(tmp_path / str(seed), steps=1, seed=seed)
    for seed, last in ((0, 2), (1, 3), (0, 6)):
        train(tmp_path / str(seed), steps=last, seed=seed, checkpoint=mirrored)
    for seed in (0, 1):
        assert_restorable(tmp_path / str(seed), seed=seed, checkpoint=mirrored)


class Renamed(Toy):
    pass


def test_another_task_is_named_and_the_earlier_ones_last_checkpoint_stays(tmp_path, mirrored, capsys):
    for task, last in ((None, 1), (Toy, 2), (Toy(), 3)):
        train(tmp_path / "run", task, steps=last, checkpoint=mirrored)
    assert not capsys.readouterr().err
    assert train(tmp_path / "run", Renamed, checkpoint=mirrored).steps_trained == 3
    assert "task toy.py:Toy, and this start has test_identity.py:Renamed" in capsys.readouterr().err
    train(tmp_path / "run", Renamed, steps=9, checkpoint=mirrored)
    assert not capsys.readouterr().err
    assert steps(tmp_path / "run") == steps(tmp_path / "mirror") == [3, 8, 9]


@pytest.mark.parametrize("changes", [SLOW, {"steps": 2}, {"batch_size": 4}, {"checkpoint": {"keep": 1}}], ids=str)
def test_a_start_that_trains_nothing_changes_nothing(tmp_path, mirrored, changes):
    del mirrored["keep"]
    train(tmp_path / "run", checkpoint=mirrored)
    before = contents(tmp_path)
    train(tmp_path / "run", **changes | {"checkpoint": mirrored | changes.get("checkpoint", {})})
    assert contents(tmp_path) == before


def test_a_resume_that_fails_in_its_first_step_leaves_the_config(tmp_path):
    train(tmp_path, steps=2)
    before = contents(tmp_path)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, variant(loss=lambda self, batch, ctx: 1 / 0), **SLOW)
    assert before.items() <= contents(tmp_path).items()


def test_rewinds_lose_nothing_and_can_be_undone(tmp_path, mirrored):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    mirrored |= {"every_steps": None, "milestones": [2, 4, 6]}
    train(run, checkpoint=mirrored)
    first, histories, files = weights(run), [], tensor_files(run)
    for step, rate in ((4, 0.01), (2, 0.02)):
        histories.append((run / "metrics.jsonl").read_text())
        train(run, resume_from=f"{run}/checkpoints/step-0000000{step}", optimizer={"lr": rate}, checkpoint=mirrored)
        files |= tensor_files(run)
        assert files == tensor_files(run) == tensor_files(mirror) and distance(weights(mirror), weights(run)) == 0
    for folder in (run, mirror):
        assert {path.read_text() for path in folder.glob("superseded-metrics*")} == set(histories)

    undo = {"resume_from": f"{run}/checkpoints/superseded-step-00000006", "checkpoint": mirrored}
    for _ in range(2):  # requeued before it has saved
        train(run, **undo)
        assert distance(weights(run), first) == 0 and (run / "metrics.jsonl").read_text() == histories[0]
    assert steps(run) == [2, 4, 6] and files == tensor_files(run) == tensor_files(mirror)
    assert [train(run, steps=last, **undo).steps_trained for last in (7, 8)] == [1, 1]
    train(tmp_path / "whole", steps=8)
    assert distance(weights(run), weights(tmp_path / "whole")) == 0
    assert_restorable(run, **undo)


def test_every_spelling_of_resume_from_is_the_same_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("run", checkpoint=EVERY_2)
    Path("link").symlink_to("run")
    path = "run/checkpoints/step-00000002"
    spellings = [path, f"{path}/", f"./{path}/manifest.json", str(tmp_path / path), path.replace("run", "link")]
    for folder in ("fork", "run"):
        for last, spelling in enumerate(spellings, 3):
            assert train(folder, steps=last, resume_from=spelling).steps_trained == 1


def test_a_rewind_that_has_not_saved_yet_is_not_undone_by_the_mirror(tmp_path, mirrored):
    train(tmp_path / "run", checkpoint=mirrored)
    train(tmp_path / "run", steps=5, resume_from=tmp_path / "run/checkpoints/step-00000005")
    assert train(tmp_path / "run", steps=7, checkpoint=mirrored, **SLOW).steps_trained == 2
    assert "superseded-step-00000006" in checkpoints(tmp_path / "mirror")


def test_a_stale_copy_follows_a_rewind_to_a_checkpoint_that_it_came_with(tmp_path, mirrored):
    run = tmp_path / "b"
    train(tmp_path / "a", checkpoint=EVERY_2)
    train(shutil.copytree(tmp_path / "a", run), steps=7, checkpoint=mirrored)
    stale = shutil.copytree(run, tmp_path / "stale")
    rewind = {"resume_from": run / "checkpoints/step-00000002", "checkpoint": mirrored}
    train(run, steps=3, **rewind)
    shutil.rmtree(run)
    assert train(stale.rename(run), steps=4, **rewind).steps_trained == 1
    assert steps(run) == [2, 3, 4]


def test_a_damaged_checkpoint_is_replaced_by_its_copy(ranks, tmp_path, mirrored):
    train(tmp_path / "run", checkpoint=mirrored)
    flip(newest(tmp_path / "run") / "rank-00000.safetensors", -1)
    results = ranks(2).run(train, tmp_path / "run", steps=7, checkpoint=mirrored)
    assert [result.steps_trained for result in results] == [1, 1]
    train(tmp_path / "whole", steps=7)
    assert distance(weights(tmp_path / "run"), weights(tmp_path / "whole")) < 1e-5


@pytest.mark.parametrize(("keep", "kept"), [(None, [1, 2, 3, 4, 5, 9]), (5, [2, 3, 4, 5, 9])])
def test_what_earlier_settings_kept_is_not_pruned(tmp_path, mirrored, keep, kept):
    train(tmp_path / "run", steps=5, checkpoint=mirrored | {"keep": keep})
    train(tmp_path / "run", steps=9, checkpoint=mirrored | {"keep": 1, "every_steps": None})
    assert steps(tmp_path / "run") == steps(tmp_path / "mirror") == kept


class TwoScores(Toy):
    def evaluate(self, ev):
        ev.log(early=abs(ev.step - 2), late=abs(ev.step - 7))


def test_the_best_by_an_earlier_metric_stays(tmp_path, mirrored):
    for last, best in ((4, "val/early"), (8, "val/late"), (11, "val/late")):
        train(tmp_path / "run", TwoScores, steps=last, eval={"every_steps": 1}, checkpoint=mirrored | {"best": best})
    assert steps(tmp_path / "run") == steps(tmp_path / "mirror") == [2, 7, 10, 11]
    assert json.loads((tmp_path / "run/earlier-best.json").read_text())["step"] == 2


class Diverging(Toy):
    def loss(self, batch, ctx):
        return super().loss(batch, ctx) * (float("nan") if ctx.step >= 3 else 1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_saves_amid_skipped_updates_leave_those_from_before(tmp_path, mirrored, precision):
    settings = {"precision": precision, "loss_scale": {"initial": 1024}, "checkpoint": mirrored}
    train(tmp_path / "run", Diverging, steps=9, **settings)
    assert steps(tmp_path / "run") == steps(tmp_path / "mirror") == [2, 3, 8, 9]


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "best.json"])
def test_someones_files_in_the_mirror_are_left_alone(tmp_path, mirrored, capsys, name):
    (tmp_path / "mirror").mkdir()
    (tmp_path / "mirror" / name).write_text(text := '{"model_type": "gpt2"}')
    settings = {"checkpoint": mirrored | {"best": "val/loss"}}
    train(tmp_path / "run", **settings)
    assert "The mirror holds" in capsys.readouterr().err
    assert_restorable(tmp_path / "run", **settings)
    assert (tmp_path / "mirror" / name).read_text() == text


@pytest.mark.parametrize("left", ["", "\0\0\0", '{"steps": 6, "ep'], ids=["empty", "zeros", "torn"])
def test_a_damaged_config_is_written_anew(tmp_path, left):
    train(tmp_path, steps=2)
    (tmp_path / "config.json").write_text(left)
    assert train(tmp_path).steps_trained == 4
    assert json.loads((tmp_path / "config.json").read_text())["steps"] == 6


@pytest.mark.parametrize("linked", ["run", "run/checkpoints", "run/checkpoints/step-00000004"])
def test_storage_that_is_not_mounted_is_an_error_at_start(tmp_path, linked):
    train(tmp_path / "run", steps=4, checkpoint=EVERY_2)
    (tmp_path / linked).rename(tmp_path / "unmounted")
    (tmp_path / linked).symlink_to(tmp_path / "storage")
    before = contents(tmp_path)
    with pytest.raises(st.UsageError, match="storage, which isn't there"):
        train(tmp_path / "run")
    assert contents(tmp_path) == before
    (tmp_path / "unmounted").rename(tmp_path / "storage")
    assert train(tmp_path / "run").steps_trained == 2


def test_an_upload_reads_few_manifests_however_many_milestones_there_are(tmp_path, mirrored, monkeypatch):
    mirrored["milestone_every_steps"] = 1
    train(tmp_path / "run", steps=30, checkpoint=mirrored)
    read, cat_file = [], LocalFileSystem.cat_file
    monkeypatch.setattr(LocalFileSystem, "cat_file", lambda fs, path: (read.append(path), cat_file(fs, path))[1])
    train(tmp_path / "run", steps=33, checkpoint=mirrored)
    assert steps(tmp_path / "mirror") == list(range(1, 34))
    assert 0 < sum(path.endswith("manifest.json") for path in read) < 30


def test_a_resume_does_not_hold_the_metrics_in_memory(tmp_path):
    train(tmp_path, steps=2)
    metrics = tmp_path / "metrics.jsonl"
    text = (json.dumps({"step": 1, "note": "x" * 10_000}) + "\n") * 2000 + metrics.read_text()
    metrics.write_text(text + '{"step": 3}\n{"st')
    tracemalloc.start()
    try:
        train(tmp_path, steps=3)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < len(text) / 4
    assert metrics.read_text().startswith(text) and metrics.read_text().count("\n") == 2003


@pytest.fixture
def earlier(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EARLIER, tmp_path / "project"))


def train_on(name, mirror, last, **changes):
    saving = {"every_steps": 1, "keep": 2, "background": False, "mirror": mirror}
    return train(name, Toy, task=None, steps=last, checkpoint=saving, **changes).steps_trained


@pytest.mark.parametrize("folder", ["kept", "moved", "behind", "lost"])
def test_an_earlier_releases_run_goes_on_in_its_mirror(earlier, capsys, folder):
    shutil.rmtree("shared-mirror/checkpoints/step-00000002")  # the other run's
    name = Path("first").rename("moved") if folder == "moved" else Path("first")
    if folder in ("behind", "lost"):
        shutil.rmtree(newest(name) if folder == "behind" else name)
    assert train_on(name, "shared-mirror", 7) == 3 and not capsys.readouterr().err
    assert [step for step in steps("shared-mirror") if step != 1] == steps(name)[-2:] == [6, 7]
    assert 1 in steps("shared-mirror") and 4 not in steps(name)
    train("whole", steps=7)
    assert distance(weights(name), weights("whole")) < 1e-6 and len(rows(name)) == 7


def test_both_runs_in_an_earlier_releases_mirror_come_back(earlier):
    before = contents(Path("shared-mirror"))
    for name, seed, done, first_row in (("second", 1, 2, 3), ("first", 0, 4, 1)):
        shutil.rmtree(name)
        assert train_on(name, "shared-mirror", 7, seed=seed) == 7 - done
        train(f"whole-{name}", steps=7, seed=seed)
        assert distance(weights(name), weights(f"whole-{name}")) < 1e-6
        assert rows(name)[0]["step"] == first_row  # the mirror had the metrics of `first` alone
        assert_restorable(Path(name), Toy, task=None, seed=seed, checkpoint={"mirror": "shared-mirror"})
    assert before.items() <= contents(Path("shared-mirror")).items()


def test_a_copy_of_an_earlier_releases_run_is_a_run_of_its_own(earlier):
    shutil.rmtree("shared-mirror/checkpoints/step-00000002")
    shutil.copytree("first", "copy")
    train_on("copy", "shared-mirror", 9, **SLOW)
    assert steps("shared-mirror") == [1, 3, 4]
    assert train_on("first", "shared-mirror", 5) == 1


@pytest.mark.parametrize("lost", [False, True])
def test_an_earlier_releases_rewind_holds(earlier, lost):
    before = tensor_files(Path("rewound-mirror"))
    if lost:
        shutil.rmtree("rewound")
    same = {"resume_from": "rewound/checkpoints/step-00000002", "optimizer": {"lr": 0.01}}
    assert train_on("rewound", "rewound-mirror", 4, **same) == 1
    assert steps("rewound-mirror") == [2, 3, 4] and before < tensor_files(Path("rewound-mirror"))


def test_an_earlier_releases_rewind_can_be_undone(earlier):
    assert train_on("rewound", "rewound-mirror", 7, resume_from="rewound/checkpoints/superseded-step-00000006") == 1
    train("whole", steps=7)
    assert distance(weights("rewound-mirror"), weights("whole")) < 1e-6
    assert [(row["step"], row["net/lr"]) for row in rows("rewound")] == [(step, 0.05) for step in range(1, 8)]
