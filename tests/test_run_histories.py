"""Runs are copied, moved, rewound, lost and given other settings, in any order, while they share their mirrors.

The truth comes from the task: its state lists the start that trained each of its steps. Nothing here reads what the
package records about a checkpoint's descent.
"""

import hashlib
import json
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as strategy
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from thinning import thinned

import scaletrain as st
from harness import whole_rows
from toy import Toy, examples, train


class Traced(Toy):
    def __init__(self, start):
        super().__init__(width=2)
        self.start, self.trail = start, []

    def data(self):
        return {"train": examples(8)}

    def train_step(self, step):
        self.trail.append(self.start)
        super().train_step(step)

    def loss(self, batch, ctx):
        ctx.log(start=self.start)
        return ctx.models["net"](batch["x"]).square().mean()

    def state_dict(self):
        return {"trail": self.trail}

    def load_state_dict(self, state):
        self.trail = state["trail"]


def trail_of(checkpoint):
    ((_, trail),) = json.loads((checkpoint / "manifest.json").read_text())["task_state"]["dict"]
    return tuple(trail)


def stock(folder):
    """The checkpoints anywhere in `folder`, under any name: each one's trail, and a hash of its files."""
    found = set()
    for manifest in folder.rglob("manifest.json"):
        content = b"".join(path.read_bytes() for path in sorted(manifest.parent.iterdir()))
        found.add((trail_of(manifest.parent), hashlib.sha256(content).hexdigest()))
    return found


def named(folder, pattern="step-*"):
    return sorted(folder.glob(f"checkpoints/{pattern}"))


@dataclass(eq=False)
class Model:
    """What a user would say about a run."""

    folder: Path
    rate: float
    mirror: Path | None
    trail: tuple = ()
    keep: int | None = 1
    milestone: int | None = None
    resume_from: str | None = None
    starts: dict = field(default_factory=dict)  # its own, each with the keep and the milestone that it had
    mirrored: bool = False  # whether it last saved with this mirror, and in this folder


RUNS = Bundle("runs")
STEPS = strategy.integers(1, 3)
CHOICE = strategy.integers(0, 9)


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.mirrors = [self.root / "mirror-0", self.root / "mirror-1"]
        self.runs = []
        self.numbers = count(1)

    def teardown(self):
        shutil.rmtree(self.root)

    def new_folder(self):
        return self.root / f"project-{next(self.numbers)}/runs/first"

    def new_rate(self):
        return next(self.numbers) / 1000

    def launch(self, run, start, steps):
        saving = {"every_steps": 1, "background": False, "keep": run.keep, "milestone_every_steps": run.milestone}
        saving["mirror"] = run.mirror and str(run.mirror)
        changes = {"optimizer": {"lr": run.rate}, "resume_from": run.resume_from, "micro_batch_size": 8}
        train(run.folder, task := Traced(start), steps=steps, checkpoint=saving, **changes)
        return tuple(task.trail)

    def start(self, run, steps):
        """Train on from `run.trail`, and check all that must hold of any start."""
        start = next(self.numbers)
        run.starts[start] = run.keep, run.milestone
        before = {place: stock(place) for place in (*self.mirrors, *(other.folder for other in self.runs))}
        expected = run.trail + (start,) * steps
        assert self.launch(run, start, len(expected)) == expected, "it went on from other weights"
        run.trail = expected
        assert tuple(round(row["net/start"]) for row in whole_rows(run.folder)) == expected
        assert all(self.is_ancestor(trail_of(path), run) for path in named(run.folder))
        assert trail_of(named(run.folder)[-1]) == expected

        for place, earlier in before.items():
            now = stock(place)
            if place not in (run.folder, run.mirror):
                assert now == earlier, "it changed what is another run's"
            for trail, _ in earlier - now:
                assert steps and self.may_go(trail, run), f"step {len(trail)} is gone from {place}"
        if steps:
            run.mirrored = run.mirror is not None
            assert not run.mirror or expected in dict(stock(run.mirror))
            self.check_pruned(run)

    def is_ancestor(self, trail, run):
        return run.trail[: len(trail)] == trail

    def may_go(self, trail, run):
        if trail[-1] not in run.starts or not self.is_ancestor(trail, run):
            return False
        return all(
            keep is not None and len(run.trail) - len(trail) >= keep and not (milestone and len(trail) % milestone == 0)
            for keep, milestone in (run.starts[trail[-1]], (run.keep, run.milestone))
        )

    def check_pruned(self, run):
        """Deleting nothing is no way to pass."""
        for newer, path in enumerate(reversed(named(run.folder))):
            trail = trail_of(path)
            if self.may_go(trail, run) and newer >= max(run.keep, run.starts[trail[-1]][0]):
                assert run.resume_from and Path(run.resume_from).name == path.name, f"{path} was not pruned"

    @initialize(target=RUNS, keep=strategy.sampled_from([1, 2, None]))
    def first_run(self, keep):
        self.runs.append(run := Model(self.new_folder(), self.new_rate(), self.mirrors[0], keep=keep))
        self.start(run, 3)
        return run

    @rule(target=RUNS, steps=STEPS)
    def another_project_takes_the_same_mirror(self, steps):
        self.runs.append(run := Model(self.new_folder(), self.new_rate(), self.mirrors[0]))
        before = stock(self.root)
        with pytest.raises(st.UsageError, match="holds another run"):
            self.launch(run, 0, steps)
        assert stock(self.root) == before
        run.mirror = None
        self.start(run, 1)
        run.mirror = self.mirrors[0]
        self.start(run, steps)
        return run

    @rule(run=RUNS, steps=strategy.integers(0, 3))
    def go_on(self, run, steps):
        self.start(run, steps)

    @rule(run=RUNS, keep=strategy.sampled_from([1, 2, 4, None]), milestone=strategy.sampled_from([None, 2, 3]))
    def change_what_is_kept(self, run, keep, milestone):
        run.keep, run.milestone = keep, milestone
        self.start(run, 2)

    @rule(run=RUNS, mirror=strategy.sampled_from([0, 1, None]), steps=STEPS)
    def change_the_rate_and_the_mirror(self, run, mirror, steps):
        run.rate = self.new_rate()
        run.mirror = None if mirror is None else self.mirrors[mirror]
        self.start(run, steps)

    @rule(target=RUNS, run=RUNS, steps=strategy.integers(0, 3))
    def copy(self, run, steps):
        folder = shutil.copytree(run.folder, self.new_folder())
        copy = replace(run, folder=folder, rate=self.new_rate(), resume_from=None, starts={}, mirrored=False)
        self.runs.append(copy)
        if steps:
            self.start(copy, steps)
        return copy

    @rule(run=RUNS)
    def move(self, run):
        folder = self.new_folder()
        folder.parent.mkdir(parents=True)
        if run.resume_from:
            run.resume_from = str(folder / "checkpoints" / Path(run.resume_from).name)
        run.folder = run.folder.rename(folder)
        run.mirrored = False

    @rule(run=RUNS, choice=CHOICE, steps=STEPS, undo=strategy.booleans())
    def rewind(self, run, choice, steps, undo):
        paths = named(run.folder, "superseded-*" if undo else "step-*")
        if not paths:
            return
        path = paths[choice % len(paths)]
        if run.resume_from is None or Path(run.resume_from) != path:  # or else it is the same command again
            run.trail = trail_of(path)
        run.resume_from = str(path) + "/" * (choice % 2)
        self.start(run, steps)

    @rule(run=RUNS, steps=STEPS)
    def requeue_on_a_fresh_node(self, run, steps):
        if run.mirrored:
            run.folder.rename(self.root / f"lost-{next(self.numbers)}")
            self.start(run, steps)

    @rule(run=RUNS, choice=CHOICE, steps=STEPS, rewinds=strategy.booleans())
    def requeue_elsewhere_and_back(self, run, choice, steps, rewinds):
        """Two nodes have the folder at the same path, each on its own disk."""
        if not run.mirrored:
            return
        stale = shutil.copytree(run.folder, self.root / f"stale-{next(self.numbers)}")
        if rewinds:
            self.rewind(run, choice, steps, undo=False)
        else:
            self.start(run, steps)
        run.folder.rename(self.root / f"lost-{next(self.numbers)}")
        stale.rename(run.folder)
        self.start(run, 1)


@pytest.mark.parametrize("histories", thinned([5, 15], [5]))
def test_random_histories(histories):
    seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(Histories, settings=settings(seeded, max_examples=histories, stateful_step_count=14))
