"""Kills runs at random moments and checks that each still ends at the right weights.

    python tests/soak.py --kills 100

Every step saves, and each restart picks a new backend and number of ranks. The kill is SIGKILL, to one rank or all.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import jobs
from harness import distance, rows, train_job, weights
from ranks import BACKENDS, Ranks

JOB = jobs.LanguageModel(width=33, optimizer=jobs.SGD | {"lr": 0.01}, clip=0.5)
STEPS = 24


def progress(folder):
    return max((int(path.name[5:]) for path in folder.glob("checkpoints/step-*")), default=0)


def soak(parent, kills, seed):
    """Returns how many kills cut a save short, and the largest distance from the plain loop."""
    dice, expected = random.Random(seed), jobs.plain_loop(JOB, steps=STEPS)[0]
    # The job's cosine schedule spans six steps, so here it is given as a function that repeats.
    optimizer = JOB.settings() | {"schedule": f"{__file__}:schedule"}
    done = torn = worst = runs = 0
    while done < kills:
        folder, runs = parent / str(runs), runs + 1
        while True:
            group, backend = Ranks(dice.choice([1, 2, 2, 3])), dice.choice(BACKENDS)
            saving = {"every_steps": 1, "keep": dice.choice([1, 2]), "background": dice.random() < 0.6}
            settings = {"steps": STEPS, "optimizer": optimizer, "checkpoint": saving, "micro_batch_size": 4}
            if done == kills or progress(folder) > STEPS - 4:
                group.run(train_job, JOB, folder, backend, **settings)
                group.stop()
                break
            group.send(train_job, JOB, folder, backend, **settings)
            moment = wait_for_a_moment(folder, group, dice)
            if not group.pipes[0].poll():
                dice.choice(group.processes).kill()
                time.sleep(dice.choice([0, 0, 0.05]))  # the others may live on for a while
                done += 1
            else:
                assert (error := group.pipes[0].recv().error) is None, error
            group.stop()
            torn += (cut := any(folder.glob("checkpoints/.partial-*")))
            print(f"kill {done}: {backend} x {group.size}, {moment}, saved step {progress(folder)}{', torn' * cut}")
        worst = max(worst, gap := distance(weights(folder), expected))
        assert gap < 1e-5, f"{folder} ended {gap} from the plain loop"
        assert [row["step"] for row in rows(folder)] == list(range(1, STEPS + 1))
    return torn, worst


def wait_for_a_moment(folder, group, dice):
    moment, start = dice.choice(["starting", "training", "training", "saving", "saving"]), progress(folder)
    leftovers = set(folder.glob("checkpoints/.partial-*"))
    reached = {
        "starting": lambda: True,
        "training": lambda: progress(folder) > start,
        "saving": lambda: progress(folder) > start and set(folder.glob("checkpoints/.partial-*")) - leftovers,
    }[moment]
    while not reached() and not group.pipes[0].poll():
        time.sleep(0.001)
    time.sleep(dice.uniform(0, {"starting": 1.5, "training": 0.15, "saving": 0.01}[moment]))
    return moment


def schedule(step, total):
    return JOB.factor(step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        torn, worst = soak(Path(scratch), arguments.kills, arguments.seed)
    print(f"{arguments.kills} kills, {torn} left a torn save; every run ended within {worst:.1e} of the plain loop")
