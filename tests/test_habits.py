"""Whatever a task does to its models, gradients or optimizers has plain torch's effect, or is refused."""

from collections import defaultdict
from itertools import product

import habits
import pytest
import script_habits
from thinning import matrix, thinned

import scaletrain as st
from harness import distance, weights
from jobs import BATCH, STEPS, Job
from ranks import BACKENDS, ENGINES


def habits_in(module):
    kinds = [kind for kind in vars(module).values() if isinstance(kind, type) and issubclass(kind, habits.Habit)]
    return [kind for kind in kinds if kind is not habits.Habit]


class HabitTask(st.Task):
    def __init__(self, kind):
        self.habit = kind()

    def models(self):
        return {name: st.Model(model, frozen=name in self.habit.frozen) for name, model in self.habit.build().items()}

    def data(self):
        return {"train": st.Data(Job().examples(), shuffle=False)}

    def optimizer(self, name, groups):
        return self.habit.optimizer(groups)

    def train_step(self, step):
        self.habit.before(step.index)
        step.update("net", lambda batch, ctx: self.habit.loss(batch, ctx.step))
        self.habit.after(step.index)


def train(kind, folder, backend, **changes):
    optimizer = {key: value for key, value in kind.config.items() if key.startswith(("clip", "schedule"))}
    config = {
        "output_dir": str(folder),
        "backend": backend,
        "steps": STEPS,
        "batch_size": BATCH,
        "micro_batch_size": kind.config.get("micro_batch_size", 2),
        "optimizer": optimizer,
        "loader": {"workers": 0},
    }
    st.train(config | changes, HabitTask(kind))


def train_with_a_resume(kind, folder, first, second, **changes):
    train(kind, folder, first, stop_at_step=3, **changes)
    train(kind, folder, second, **changes)


def assert_plain(kind, folder):
    expected = habits.plain_loop(kind)
    assert distance(weights(folder), expected) < 1e-5
    return expected


def named(value):
    return getattr(value, "__name__", str(value))


HABITS = [*habits_in(habits), *habits_in(script_habits)]

# Where a habit once went wrong, or is aimed at one engine's way of working.
WEAK_SPOTS = [
    (habits.KeptParameters, "fsdp"),
    (habits.PartOfABlockAfterwards, "fsdp"),
    (habits.PartOfABlockBeforehand, "fsdp"),
    (habits.NormInARecomputation, "fsdp"),
    (habits.NormInARecomputation, "zero3"),
    (habits.ZeroGradInTheLoss, "fsdp"),
    (habits.ZeroGradInTheLoss, "zero3"),
    (habits.ClampInAStepHook, "zero2"),
    (habits.ClipInAStepHook, "ddp"),
    (habits.DecayInStepHooks, "zero2"),
    (script_habits.MoveEveryStep, "fsdp"),
    (script_habits.Snapshot, "zero3"),
]


def one_engine_for_each_outcome():
    """Each habit trains on one engine, and meets each of its refusals on one. The engines take turns."""
    cases = []
    for turn, kind in enumerate(HABITS):
        engines_by_refusal = defaultdict(list)
        for engine in ENGINES:
            engines_by_refusal[kind.refused.get(engine)].append(engine)
        for engines in engines_by_refusal.values():
            cases.append((kind, engines[turn % len(engines)]))
    return cases


@pytest.mark.parametrize(
    ("kind", "backend"), thinned(product(HABITS, ENGINES), one_engine_for_each_outcome() + WEAK_SPOTS), ids=named
)
def test_a_habit_has_its_plain_effect_or_is_refused(ranks, tmp_path, kind, backend):
    if backend in kind.refused:
        error = ranks(kind.ranks_to_refuse).attempt(train, kind, tmp_path, backend)[0].error
        assert isinstance(error, st.UsageError) and kind.refused[backend] in str(error), error
    else:
        ranks(kind.ranks_to_train).run(train_with_a_resume, kind, tmp_path, backend, backend)
        assert_plain(kind, tmp_path)


OTHER_BACKENDS = [backend for backend in BACKENDS if backend not in ENGINES]


@pytest.mark.parametrize(
    ("kind", "backend"),
    matrix([habits.AssignData, habits.ClampHook, habits.SchedulerOnAdam], OTHER_BACKENDS),
    ids=named,
)
def test_the_other_backends_hand_over_to_ddp(ranks, tmp_path, kind, backend):
    ranks(2).run(train_with_a_resume, kind, tmp_path, backend, "ddp")
    assert_plain(kind, tmp_path)
