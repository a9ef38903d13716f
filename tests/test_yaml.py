"""A config in YAML gives what the same one in JSON does, and a mistake in either names its file and line."""

import json
import re

import pytest
from ruamel.yaml import YAML

import scaletrain as st
from harness import ROOT, command, distance, examples_in, weights
from scaletrain.cli import main
from scaletrain.config.loading import load_config, to_json
from toy import config, train

BASE = {"output_dir": "runs/é", "steps": 10000, "batch_size": 8, "backend": "zero2", "optimizer": {"lr": 0.001}}
TEXT = "output_dir: runs/é\nsteps: 10000\nbatch_size: 8\nbackend: zero2\noptimizer:\n  lr: 1e-3\n"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(content, name="run.yaml"):
    with open(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return name


def dump(values, name="run.yaml"):
    with open(name, "wb") as file:
        YAML().dump(values, file)
    return name


def refusal(sources, overrides=()):
    with pytest.raises(st.UsageError) as caught:
        load_config(sources, overrides)
    return str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.rstrip(),
        TEXT.replace(": ", ":\t"),
        TEXT.replace("\n", "\t\n\t\n\t# a comment\n"),
        TEXT.replace("\n", "\t# a comment\n"),
        TEXT.replace("steps", "Steps").replace("batch_size", "batch-size").replace("zero2", "ZeRO-2"),
        f"---\n{TEXT}...\n",
        f"---\n{TEXT}---\n# nothing\n",
        f"%YAML 1.2\n---\n{TEXT}",
        f"%YAML 1.1\n---\n{TEXT}",
        f"$schema: schema.json\n{TEXT}",
        json.dumps(BASE, indent="\t"),
    ],
)
def test_files_as_people_save_them(content):
    assert load_config(write(content)) == load_config(BASE)


@pytest.mark.parametrize("name", ["run.yml", "RUN.YAML", "run.json.yaml"])
def test_the_suffix_in_any_form(name):
    assert load_config(write(TEXT, name)) == load_config(BASE)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *[(text, text) for text in ("no", "on", "Off", "y", "12:30:00", "1-12:00", "2026-12-30", "2026_12_30", "=")],
        ("2026-12-30 10:00:00", "2026-12-30 10:00:00"),
        ("1e-3", 0.001),
        ("3E+4", 30000.0),
        (".5", 0.5),
        ("010", 10),
        ("009", 9),
        ("10_000", 10000),
        ("0x10", 16),
        ("True", True),
        ("~", None),
        ("", None),
        ("'007'", "007"),
        (json.dumps("🙂"), "🙂"),
        ("'None'", "None"),
        ("!!str 1.10", "1.10"),
        ("|\n    two\n    \tlines", "two\n\tlines\n"),
        ("'a\tb'", "a\tb"),
        ("{on: 1, 2026-12-30: 2, '3': 3}", {"on": 1, "2026-12-30": 2, "3": 3}),
    ],
)
def test_values_are_those_of_yaml_1_2(written, value):
    read = load_config(write(f"{TEXT}task_args:\n  value: {written}\n")).task_args["value"]
    assert read == value and type(read) is type(value)


def test_anchors_and_merge_keys():
    text = """optimizers:
  g: &first {lr: 1, eps: 2, betas: &betas [0.5, 0.9]}
  d: &second {<<: *first, lr: 3}
  e: {eps: 4, <<: [*second, *first]}
task_args: {betas: *betas}
"""
    loaded = load_config(write(TEXT + text), ["optimizers.g.eps=5"])
    found = {name: section.arguments() for name, section in loaded.optimizers.items()}
    assert found == {
        "g": {"lr": 1, "eps": 5, "betas": [0.5, 0.9]},
        "d": {"lr": 3, "eps": 2, "betas": [0.5, 0.9]},
        "e": {"lr": 3, "eps": 4, "betas": [0.5, 0.9]},
    }
    assert loaded.task_args == {"betas": [0.5, 0.9]}


@pytest.mark.parametrize(
    ("added", "line", "message"),
    [
        ("steps: 5", 7, "duplicate key 'steps', already on line 2"),
        ("  lr: 5", 7, "duplicate key 'lr', already on line 6"),
        ("Steps: 5", 7, "duplicate key 'Steps': it is also on line 2"),
        ("task_args:\n  <<: {a: 1}\n  b: 1\n  b: 2", 10, "duplicate key 'b', already on line 9"),
        ("eval:\n  every_step: 5", 8, "unknown key 'eval.every_step'. Did you mean 'every_steps'"),
        ("  schedule:\n    warmup: 5", 8, "unknown key 'optimizer.schedule.warmup'"),
        ("seed: many", 7, "seed: should be a valid integer"),
        ("  groups:\n    - match: a\n    - match: b\n      lr: -1", 10, "optimizer.groups.1.lr: should be greater"),
        ("profile:\n  - 1\n  - x", 9, "profile.1: should be a valid integer"),
        ("log:\n  trackers: wandbb", 8, "Did you mean 'wandb'"),
        ("ema: 2", 7, "ema.decay: should be less than 1"),
        ("compile:\n  loss: true\n  fullgraph: 3", 9, "fullgraph: should be a valid boolean"),
        ("compile: fast", 7, "compile: should be true, false or a mode"),
        ("  schedule:\n    type: cosine\n    gamma: 0.5", 9, "'gamma' does not apply to the schedule cosine"),
        ("weights:\n  net:\n    strict: false", 8, "weights.net.path: this key is required"),
        ("validation_split: 2.5", 7, "should be a share below 1"),
        ("tf32: yes", 7, "Write true or false"),
        ("resume_from: 2024", 7, "Put it in quotes"),
        ("eval:\n  # every_steps: 5", 7, "Give it a value, or remove it"),
        ("checkpoint:\n  mirror: None", 8, "Write null"),
        ("  clip_norm: .inf", 7, ".inf is not a finite number"),
        ("task_args: {a: .NaN}", 7, ".NaN is not a finite number"),
        ("task_args: {a: 1e999}", 7, "not a finite number"),
        ("task_args: {a: !!int x}", 7, "'x' is not a valid int"),
        ("task_args:\n  1: a", 8, 'Put this one in quotes: "1"'),
        ("task: {{name}}", 7, "a key should be text"),
        ("task: !!python/object/apply:os.mkdir [made]", 7, "the tag !!python/object/apply:os.mkdir is not read"),
        ("task: !!binary YQ==", 7, "the tag !!binary is not read"),
        ("task_args: !include more.yaml", 7, "the tag !include is not read"),
        ("task_args: &a {b: [*a]}", 7, "&a holds an alias of itself"),
        ("task_args: &a {<<: *a}", 7, "&a holds an alias of itself"),
        ("task_args: {<<: 1}", 7, "takes an alias of a mapping"),
        ("  groups:\n    - match: *.bias", 8, "starts with * needs quotes"),
        ("eval:\n\tevery_steps: 5", 8, "found a tab"),
        ("\xa0\xa0clip_norm: 1", 7, "Use plain spaces"),
        ("eval:\xa0\n  batch_size: 1", 7, "special space '\\xa0'"),
        ("seed:\xa01\nema: 0.9", 7, "special space '\\xa0'"),
        ("```", 7, "Markdown's code fence"),
        ("seed: '1'", 7, "Write it without quotes"),
        ("task_args: {width:3}", 7, "a space after the colon"),
        ("seed:1\nema: 0.9", 7, "a space after the colon"),
        ("   eps: 1", 7, "Check the indentation"),
        (" eps: 1", 7, "Check the indentation"),
        ('resume_from: "C:\\Users"', 7, "Use single quotes"),
        ("profile: [1, 2\nseed: 1", 8, "that starts on line 7"),
        ("task: 'a.py:B\nseed: 1", 9, "that starts on line 7"),
        ("task: a\x07", 7, "doesn't allow the character '\\x07'"),
        ("---\nseed: 1", 8, "a second document"),
    ],
)
def test_a_mistake_names_its_line(added, line, message, tmp_path):
    said = refusal(write(f"{TEXT}{added}\n"))
    assert said.startswith(f"run.yaml, line {line}: ") and message in said
    assert [path.name for path in tmp_path.iterdir()] == ["run.yaml"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "run.yaml is empty"),
        ("# later\n---\n", "run.yaml is empty"),
        ("- steps: 1\n", "line 1: a config holds keys and values at the top"),
        (TEXT.encode("cp1252"), "line 1: not UTF-8"),
        (f"%YAML 1.3\n---\n{TEXT}", "Remove the line '%YAML 1.3'"),
        (f"%YAML 1.1\n---\n{TEXT}task_args: {{pack: no}}", "line 9: no means one thing in YAML 1.1"),
        (f"%YAML 1.1\n---\n{TEXT}seed: 010", "line 9: 010 means one thing in YAML 1.1"),
        ((ROOT / "launch/accelerate/plain.yaml").read_text(), "accelerate launch --config_file run.yaml"),
        ("zero_optimization: {stage: 2}", "--set backend.deepspeed_config=run.yaml"),
    ],
)
def test_a_file_that_is_no_config_says_why(content, message):
    assert message in refusal(write(content))


def test_yaml_under_another_name_is_told_its_suffix():
    assert "End its name in .yaml" in refusal(write(f"# mine\n{TEXT}", "run.txt"))


def multiplying(template):
    levels = [f"  a{n + 1}: &a{n + 1} " + template % ", ".join([f"*a{n}"] * 9) for n in range(12)]
    return "task_args:\n  a0: &a0 {a: b}\n" + "\n".join(levels)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param("task: " + "x" * 2**20, "larger than 1 MB", id="large"),
        pytest.param("task_args: " + "[" * 500_000, "deeper than 32", id="deep"),
        pytest.param("task_args: " + "[" * 32 + "]" * 32, "deeper than 32", id="just too deep"),
        pytest.param(multiplying("[%s]"), "aliases repeat this", id="aliases"),
        pytest.param(multiplying("{<<: [%s]}"), "aliases repeat this", id="merges"),
        pytest.param(f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]", "aliases repeat this", id="long text"),
        pytest.param("steps: " + "9" * 10_000, "not a valid int", id="long number"),
    ],
)
@pytest.mark.timeout(60)
def test_outsized_files_are_refused(content, message):
    assert message in refusal(write(content))


def test_a_mistake_is_found_in_whichever_file_it_stands():
    first = write(TEXT.replace("zero2", "fdsp") + "seed: -1\nprofile: [1, 0]\neval:\n  batch_size: 0\n")
    text = '{"backend": {"bucket_mb": 1}, /* a\n */ "eval": {"at_start": 1},\n"profile": [[], 2,\n "x"]}'
    second = write(text, "more.json")
    places = {re.search(r"(.*?)([\w.]+): (should|')", line)[2]: line for line in refusal([first, second]).splitlines()}
    assert {key: line.partition(key)[0] for key, line in places.items()} == {
        "backend.name": "run.yaml, line 4: ",
        "seed": "run.yaml, line 7: ",
        "eval.batch_size": "run.yaml, line 10: ",
        "eval.at_start": "more.json, line 2: ",
        "profile.0": "more.json, line 3: ",
        "profile.2": "more.json, line 4: ",
    }


def test_a_file_is_not_blamed_for_a_later_value():
    assert refusal(write(TEXT), ["steps=0"]).startswith("steps: ")
    assert refusal([write(TEXT), {"backend": "fdsp"}]).startswith("backend.name: ")


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.json")), ids=lambda path: path.name)
def test_the_shipped_configs_are_the_same_in_yaml(path):
    backend = ROOT / "configs/backends/zero3.json"
    in_yaml = [dump(json.loads(file.read_text()), f"{file.stem}.yaml") for file in (path, backend)]
    assert to_json(load_config(in_yaml)) == to_json(load_config([path, backend]))


def test_the_manuals_two_examples_are_one_config():
    in_yaml = write(examples_in("docs/config.md", "yaml"))
    assert load_config(in_yaml) == load_config(write(examples_in("docs/config.md", "json"), "run.json"))


def test_a_deepspeed_file_may_be_yaml():
    write("zero_optimization:\n  stage: 3\ngradient_clipping: 5e-1\n", "ds.yml")
    loaded = load_config(write(TEXT.replace("zero2", "{deepspeed_config: ds.yml}")))
    assert (loaded.backend.name, loaded.optimizer.clip_norm) == ("zero3", 0.5)


def test_a_run_starts_from_yaml_and_goes_on_from_json(tmp_path):
    settings = config("run", task=f"{ROOT}/tests/toy.py:Toy", steps=4)
    assert main(["train", dump(settings), "--set", "stop_at_step=2"]) == 0
    st.train(write(json.dumps({"$schema": "schema.json"} | settings), "run.json"))
    train(tmp_path / "whole", steps=4)
    assert distance(weights(tmp_path / "run"), weights(tmp_path / "whole")) == 0
    assert "$schema" not in (tmp_path / "run/config.json").read_text()


MINE = """import scaletrain as st
from toy import Toy

class Mine(Toy):
    def __init__(self, width: int = 1, pack=False):
        super().__init__()

class Watch(st.Callback):
    def __init__(self, loud=False):
        pass
"""


@pytest.mark.parametrize("words", [["train"], ["submit", "--time=10", "--dry-run"]], ids=["train", "submit"])
@pytest.mark.parametrize(
    ("added", "message"),
    [
        ("task_args:\n  widht: 2", "line 6: unknown key 'task_args.widht'"),
        ("task_args:\n  width: wide", "line 6: task_args.width: should be a valid integer"),
        ("task_args:\n  pack: no", "line 6: task_args.pack: should be true or false"),
        ("optimizer:\n  weight_decy: 0", "line 6: unknown key 'optimizer.weight_decy'"),
        ("optimizer:\n  amsgrad: off", "line 6: optimizer.amsgrad: should be true or false"),
        ("callbacks: [{type: 'mine.py:Watch', loud: no}]", "line 5: callbacks: Watch's loud: should be true or false"),
    ],
)
def test_a_constructors_arguments_are_checked_by_line(words, added, message, capsys):
    write(MINE, "mine.py")
    write(f"task: mine.py:Mine\noutput_dir: run\nsteps: 1\nbatch_size: 2\n{added}\n")
    assert main([*words, "run.yaml"]) == 2
    assert f"error: run.yaml, {message}" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plan", "verify", "find-lr", "find-batch-size"])
@pytest.mark.full
def test_the_tools_name_the_line_too(name):
    settings = dump(config("run", task=f"{ROOT}/tests/toy.py:Toy"))
    done = command(name, settings, write("optimizer:\n  weight_decy: 0\n", "more.yaml"))
    assert done.returncode == 2 and "error: more.yaml, line 2: unknown key 'optimizer.weight_decy'" in done.stderr
