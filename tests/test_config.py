"""Configs as people write them, and what a mistake in one says."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as strategy

import scaletrain as st
from harness import ROOT
from ranks import BACKENDS
from scaletrain.config.files.json_text import parse_json
from scaletrain.config.loading import load_config, to_json
from scaletrain.trainer.tasks import build_task

BASE = {"output_dir": "runs/é", "steps": 10000, "batch_size": 8, "backend": "zero2-offload", "optimizer": {"lr": 0.001}}
TEXT = json.dumps(BASE, indent=2, ensure_ascii=False)


def load(tmp_path, content):
    (path := tmp_path / "config.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n"),
        "// first\r" + TEXT.replace("\n", "\r"),
        TEXT.replace("10000", "1e4"),
        TEXT.replace("10000", "10000.0"),
        TEXT.replace("steps", "Steps").replace('"lr"', '"LR"').replace("zero2-offload", "ZeRO2_Offload"),
        TEXT.replace("8,", '8, // per step, "quoted": {\n /* and\n more */ # too'),
        TEXT.replace("0.001", "0.001,").replace("  }", "  },"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert load(tmp_path, content) == load_config(BASE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.replace('"steps"', '"step"'), "unknown key 'step'. Did you mean 'steps'"),
        (
            TEXT.replace('"lr": 0.001', '"schedule": {"warmup": 5}'),
            "'optimizer.schedule.warmup'. Did you mean 'warmup_steps'",
        ),
        (TEXT.replace("8,", '8,\n "steps": 5,'), "line 5: duplicate key 'steps', already on line 3"),
        (TEXT.replace("8,", '8, "STEPS": 5,'), "duplicate key 'STEPS'"),
        (TEXT.replace("10000", '"many"'), 'steps: should be a valid integer, not "many"'),
        (TEXT.replace("10000", "true"), "steps: should be a valid integer, not true"),
        (TEXT.replace("10000", "2.5"), "steps: should be a valid integer"),
        (TEXT.replace("10000", "0"), "steps: should be greater than or equal to 1"),
        (TEXT.replace("0.001", "NaN"), "line 7: NaN is not a finite number"),
        (TEXT.replace("8,", "8"), "line 5: not valid JSON"),
        (TEXT.replace("8,", "8,,"), "line 4: not valid JSON"),
        (TEXT.replace("zero2-offload", "fdsp"), "backend.name: 'fdsp' is unknown. Did you mean 'fsdp'"),
        (
            TEXT.replace('"zero2-offload"', '{"name": "ddp", "group_size": 2}'),
            "'group_size' does not apply to the backend ddp",
        ),
        (TEXT.replace('"lr": 0.001', '"schedule": "step"'), "the schedule step needs 'step_size'"),
        (TEXT.replace("8,", '8, "epochs": 2,'), "exactly one of 'steps' and 'epochs'"),
        (TEXT.replace('"batch_size": 8,', ""), "batch_size: this key is required"),
        (TEXT.encode("cp1252"), "line 2: not UTF-8"),
        ("[1]", "one JSON object"),
        (" \n", "is empty"),
    ],
)
def test_mistakes_are_named(tmp_path, content, message):
    with pytest.raises(st.UsageError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param('{"task_args": "' + "x" * 2**20 + '"}', "larger than 1 MB", id="large"),
        pytest.param("[" * 500_000, "deeper than 32", id="deep"),
        pytest.param('{"task_args":' * 33 + "1" + "}" * 33, "deeper than 32", id="just too deep"),
        pytest.param('"\\' * 400_000, "not valid JSON", id="open strings"),
        pytest.param("/* " * 300_000 + "x", "not valid JSON", id="open comments"),
        pytest.param('{"steps": ' + "9" * 100_000 + "}", "not valid JSON", id="long number"),
    ],
)
@pytest.mark.timeout(30)
def test_outsized_files_are_refused(tmp_path, content, message):
    with pytest.raises(st.UsageError, match=message):
        load(tmp_path, content)


VALUES = strategy.recursive(
    strategy.none() | strategy.booleans() | strategy.integers() | strategy.text('a/*#,]}"\\\n é'),
    lambda inner: strategy.lists(inner, max_size=3) | strategy.dictionaries(strategy.text('a/*"{:'), inner, max_size=3),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(VALUES)
def test_text_that_looks_like_comments_or_commas_stays_text(value):
    assert parse_json(json.dumps(value, indent=1), "test").values == value


def test_layers_merge_from_left_to_right_and_then_the_overrides():
    later = {"backend": {"bucket_mb": 4}, "optimizer": {"betas": [0.5, 0.9]}, "epochs": 2}
    overrides = ["optimizer.lr=3e-4", "output_dir=2024", "compile=True", "task_args.Name=a=b", "task_args.sizes=[1, 2]"]
    config = load_config([BASE, later], overrides)
    assert (config.backend.name, config.backend.bucket_mb) == ("zero2-offload", 4)
    assert config.optimizer.arguments() == {"lr": 3e-4, "betas": [0.5, 0.9]}
    assert (config.steps, config.epochs, config.output_dir, config.compile) == (None, 2, "2024", True)
    assert config.task_args == {"Name": "a=b", "sizes": [1, 2]}
    assert load_config([BASE, later, {"backend": "fsdp"}]).backend.bucket_mb is None


def test_an_optimizers_own_schedule_completes_the_shared_one():
    shared = {"optimizer": {"schedule": {"type": "cosine", "min_factor": 0.5}}}
    config = load_config(
        [BASE, shared, {"optimizers": {"d": {"schedule": {"warmup_steps": 3}}, "g": {"schedule": "linear"}}}]
    )
    own = config.optimizers["d"].schedule
    assert (own.type, own.min_factor, own.warmup_steps) == ("cosine", 0.5, 3)
    assert config.optimizers["g"].schedule.min_factor == 0


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.json")), ids=lambda path: path.name)
@pytest.mark.parametrize("backend", BACKENDS)
def test_shipped_configs_load_and_survive_being_stored(path, backend):
    config = load_config([path, ROOT / f"configs/backends/{backend}.json"])
    assert config.backend.name == backend
    again = load_config(to_json(config))
    assert to_json(again) == to_json(config)
    assert [own.model_fields_set for own in again.optimizers.values()] == [
        own.model_fields_set for own in config.optimizers.values()
    ]


def test_a_task_file_is_also_found_beside_its_config(tmp_path):
    (tmp_path / "mine.py").touch()
    assert load(tmp_path, json.dumps(BASE | {"task": "mine.py:Mine"})).task == f"{tmp_path}/mine.py:Mine"


def test_a_mirrors_password_is_not_stored():
    config = load_config(BASE | {"checkpoint": {"mirror": "sftp://me:s3:cr@t@host/runs"}})
    assert to_json(config)["checkpoint"]["mirror"] == "sftp://me:***@host/runs"


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs/config.md").read_text()
    schema = st.Config.model_json_schema()
    keys = {key for section in (schema, *schema["$defs"].values()) for key in section["properties"]}
    assert [key for key in keys if f"{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lr=0.1", "Did you mean 'optimizer.lr'"),
        ("learning-rate=0.1", "Did you mean 'optimizer.lr'"),
        ("weight_decay=0", "Did you mean 'optimizer.weight_decay'"),
        ("Warmup_Steps=5", "Did you mean 'optimizer.schedule.warmup_steps'"),
        ("schedule.type=cosine", "Did you mean 'optimizer.schedule'"),
        ("clip_nrom=1", "Did you mean 'clip_norm'"),
        ("max_grad_norm=1", "Did you mean 'optimizer.clip_norm'"),
        ("clip_norm_type=1", "Did you mean 'optimizer.clip_norm_type'"),
        ("checkpoint.clip_norm=1", "Did you mean 'clip_norm' or 'optimizer.clip_norm'"),
        ("every_steps=5", "'checkpoint.every_steps' or 'eval.every_steps' or 'log.every_steps'"),
        ("checkpoint.output_dir=a", "Did you mean 'output_dir', at the top level"),
        ("optimizer.schedule.lr=1", "Did you mean 'optimizer.lr'"),
        ("eval.patience=1", "'early_stopping.patience'"),
        ("xyzzy=1", "Choose from: task, "),
    ],
)
def test_a_key_at_the_wrong_level_is_shown_its_place(tmp_path, setting, message):
    with pytest.raises(st.UsageError, match=message):
        load_config(BASE, [setting])
    layer = 1
    for name in reversed(setting.partition("=")[0].split(".")):
        layer = {name: layer}
    with pytest.raises(st.UsageError, match=message):
        load(tmp_path, json.dumps(BASE | layer))


def test_a_dotted_key_in_a_file_is_shown_nested(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(BASE | {"optimizer.lr": 0.1}))
    with pytest.raises(st.UsageError, match=r'write {"optimizer": {"lr"'):
        load_config(tmp_path / "c.json")


@pytest.mark.parametrize("name", ["cosin", "xyzzy"])
def test_an_unknown_schedule_says_how_to_name_ones_own(name):
    with pytest.raises(st.UsageError, match=r"'cosine'?.*'file\.py:function'|Choose from.*'file\.py:function'"):
        load_config(BASE, [f"optimizer.schedule={name}"])


def test_compile_takes_a_mode_or_its_options():
    mode = "max-autotune-no-cudagraphs"
    spelt_out = load_config(BASE | {"compile": True, "compile_options": {"mode": mode, "dynamic": True}})
    dynamic = {"compile_options": {"dynamic": True}}
    assert load_config(BASE | dynamic | {"compile": mode}) == spelt_out
    assert load_config(BASE | dynamic, ["compile=Max_Autotune_No_CUDAGraphs"]) == spelt_out
    assert load_config(BASE | {"compile": {"Mode": mode, "dynamic": True}}) == spelt_out
    assert load_config(st.Config(**BASE, **dynamic, compile=mode)) == spelt_out
    assert load_config(BASE | {"compile": mode}, ["compile_options.mode=default"]).compile_options.mode == "default"
    assert not load_config(BASE | {"compile": mode}, ["compile=false"]).compile


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"compile": "reduce-overhead"}, "uses CUDA graphs.* accumulation .*Use 'default'"),
        ({"compile_options": {"mode": "max-autotune"}}, "uses CUDA graphs.*Use 'max-autotune-no-cudagraphs'"),
        ({"compile": "fast"}, "compile: should be true, false or a mode.*Choose from: default"),
        ({"compile": "default", "compile_options": {"mode": "max-autotune-no-cudagraphs"}}, "disagree"),
    ],
)
def test_a_compile_mode_that_cannot_run_says_why(layer, message):
    with pytest.raises(st.UsageError, match=message):
        load_config(BASE | layer)


class Typed(st.Task):
    def __init__(self, prefix: int = 0, path: str | None = None, name="", root: Path = Path(), task=None, **others):
        self.got = {"prefix": prefix, "path": path, "name": name, "root": root, "task": task, **others}

    def loss(self, batch, ctx):
        raise NotImplementedError


def test_a_set_value_is_text_or_a_number_by_what_takes_it():
    given = {"prefix": "16", "path": "007", "name": "1.10", "root": "2024", "task": "3", "mirror": "0.5"}
    overrides = [f"task_args.{name}={text}" for name, text in given.items()]
    overrides += ["weights.net=2024", "weights.other.path=1", "weights.other.model=2", "optimizer.prefix=3"]
    config = load_config(BASE, overrides)
    expected = given | {"prefix": 16, "task": 3, "mirror": 0.5}
    assert build_task(config, Typed).got == expected
    assert build_task(load_config(to_json(config)), Typed).got == expected
    assert (config.weights["net"].path, config.weights["other"].model) == ("2024", "2")
    assert config.optimizer.arguments()["prefix"] == 3
    with pytest.raises(st.UsageError, match="should be a valid string"):
        build_task(load_config(BASE, ["task_args.path=1", 'task_args={"path": 2}']), Typed)


def test_storing_a_config_uses_up_no_iterator_in_it(tmp_path):
    rates = iter([0.1, 0.2])
    with (tmp_path / "log.txt").open("w") as file:
        arguments = {"task_args": {"schedules": [rates]}, "callbacks": [{"type": "a.py:Watch", "file": file}]}
        stored = to_json(load_config({"output_dir": "run", "steps": 1, "batch_size": 1} | arguments))
    assert stored["task_args"] == {"schedules": ["<list_iterator>"]}
    assert stored["callbacks"][0]["file"] == "<TextIOWrapper>"
    assert list(rates) == [0.1, 0.2]
