"""What a start builds its task from, and what it says that it has trained."""

import pytest
import torch

import scaletrain as st
from toy import Toy, config, train


def test_a_task_is_built_from_the_first_seed_of_its_run(tmp_path):
    draws = []

    class Drawing(Toy):
        def __init__(self):
            super().__init__()
            draws.append(torch.rand(()).item())

    train(tmp_path / "run", Drawing, seed=1, stop_at_step=2)
    train(tmp_path / "run", Drawing, seed=2)
    st.evaluate(config(tmp_path / "run", seed=3), Drawing)
    train(tmp_path / "branch", Drawing, seed=4, steps=7, resume_from=str(tmp_path / "run"))
    train(tmp_path / "other", Drawing, seed=2, steps=1)
    assert draws[:4] == [draws[0]] * 4 and draws[4] != draws[0]


def test_a_mistake_in_the_task_leaves_no_folder(tmp_path):
    with pytest.raises(st.UsageError, match="widht"):
        train(tmp_path / "run", task_args={"widht": 3})
    assert not (tmp_path / "run").exists()


def test_a_start_says_what_it_trained(tmp_path, capsys):
    for changes, steps, words in [
        ({"max_minutes": 1e-9}, 0, "Nothing was trained: max_minutes stopped this start"),
        ({"stop_at_step": 2}, 2, "Trained on 16 examples"),
        ({"stop_at_step": 2}, 0, "Nothing was trained: the run is at step 2, and `stop_at_step` is 2."),
        ({}, 4, "Trained on 24 examples"),
        ({"optimizer": {"lr": 1.0}}, 0, "Nothing was trained: the run is at step 6, and `steps` is 6."),
        ({"steps": 3}, 0, "`steps` is 3."),
        ({"steps": None, "epochs": 1}, 0, "`epochs` is 1."),
    ]:
        assert train(tmp_path, **changes).steps_trained == steps
        said = capsys.readouterr().out
        assert words in said and ("Finished" in said) == (steps == 4)
