"""The schema takes the files that the loader takes, and `init` leads an editor to it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

import scaletrain as st
from harness import ROOT
from scaletrain.cli import main
from scaletrain.config.loading import load_config
from scaletrain.config.reference.json_schema import TORCH_SCHEDULERS, config_schema
from scaletrain.config.sections.optimizer import torch_schedulers

SCHEMA = config_schema()
VALIDATOR = jsonschema.Draft7Validator(SCHEMA)
BASE = {"output_dir": "run", "steps": 10, "batch_size": 8, "eval": {"every_steps": 1}}


def complaints(values):
    return [f"{error.json_path}: {error.message}" for error in VALIDATOR.iter_errors(values)]


def test_the_command_prints_a_valid_schema_without_importing_torch():
    program = "import sys; from scaletrain.cli import main; main(['schema']); assert 'torch' not in sys.modules"
    printed = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, timeout=120))
    assert printed == SCHEMA
    assert jsonschema.validators.validator_for(printed) is jsonschema.Draft7Validator
    jsonschema.Draft7Validator.check_schema(printed)


def test_every_key_is_described():
    for section in (SCHEMA, *SCHEMA["$defs"].values()):
        for key, entry in section["properties"].items():
            assert entry["description"] and "](" not in entry["description"], key
    assert SCHEMA["properties"]["batch_size"]["description"] == "Examples in a step, over all ranks."


def test_it_knows_torchs_schedulers():
    assert set(TORCH_SCHEDULERS) == set(torch_schedulers())


def test_shipped_and_stored_configs_pass():
    files = [*ROOT.glob("configs/**/*.json"), *ROOT.glob("tests/fixtures/released/*/run/config.json")]
    assert len(files) > 20
    for file in files:
        assert complaints(json.loads(file.read_text())) == [], file
    for file in ROOT.glob("configs/*.json"):
        assert complaints(load_config(file).model_dump(mode="json")) == [], file


def test_the_manuals_examples_pass():
    checked = 0
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for text in re.findall(r"```(?:json|yaml)\n(.*?)```", page.read_text(), re.DOTALL):
            if text.startswith('"'):  # a few keys of a config
                text = f"{{{text}}}"
            for example in re.split(r"\n(?=\{)", text):
                values = YAML(typ="safe").load(example)
                if values.keys() & st.Config.model_fields.keys():
                    assert complaints(values) == [], page
                    checked += 1
    assert checked >= 8


@pytest.mark.parametrize(
    "values",
    [
        {"$schema": "schema.json"},
        {"Micro-Batch-Size": "Auto", "Optimizer": {"LR": 1, "Schedule": {"Type": "WSD", "Decay-Steps": 2}}},
        {"backend": "ZeRO2_Offload", "precision": "BF16"},
        {"compile": {"fullgraph": True}},
        {"weights": {"net": "a.pt", "other": {"path": "b.pt", "strict": False}}},
        {"callbacks": ["a.py:B", {"type": "a.py:C", "every": 2}]},
        {"optimizer": {"type": "SGD", "nesterov": True, "groups": [{"match": "*.bias", "ndim": 1, "lr_scale": 2}]}},
        {"optimizer": {"schedule": {"type": "CyclicLR", "mode": "triangular", "base_lr": 0, "max_lr": 1}}},
        {"optimizers": {"d": {"schedule": {"Type": "mine.py:Rate", "gamma": "own"}}}},
    ],
)
def test_what_the_loader_takes_passes(values):
    load_config([BASE, values])
    assert complaints(values) == []


@pytest.mark.parametrize(
    "values",
    [
        {"step": 1},
        {"Steps": "many"},
        {"eval": {"every_step": 1}},
        {"eval": {"$schema": "schema.json"}},
        {"backend": "fdsp"},
        {"backend": {"nmae": "fsdp"}},
        {"compile": "reduce-overhead"},
        {"compile": {"full_graph": True}},
        {"weights": {"net": {"path": "a.pt", "stict": False}}},
        {"callbacks": [{"every": 2}]},
        {"log": {"trackers": ["wandbb"]}},
        {"seed": 2**63},
        {"optimizer": {"clip_norm_type": 0.5}},
        {"optimizer": {"schedule": "cosin"}},
        {"optimizer": {"schedule": {"warmup": 1}}},
        {"optimizer": {"schedule": {"type": "cosine", "Min_Factor": 2}}},
        {"optimizer": {"schedule": {"type": "StepLR", "warmup_steps": -1}}},
        {"optimizers": {"d": {"schedule": {"type": "cosine", "warmup_step": 1}}}},
    ],
)
def test_what_the_loader_refuses_is_flagged(values):
    with pytest.raises(st.UsageError):
        load_config([BASE, values])
    assert complaints(values)


def key_paths(section, path=()):
    for key, field in section.model_fields.items():
        yield (*path, key)
        for kind in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if hasattr(kind, "model_fields") and not hasattr(field.annotation, "__origin__"):
                yield from key_paths(kind, (*path, key))


VALUES = [None, True, -1, 0, 1, 30.0, 0.5, "", "auto", "INF", "Max", "csv", "a.py:B", [], [2], ["csv"], {}, {"a": 1}]
# The loader's words for a rule that ties keys together, or that only another file can settle.
BEYOND_A_SCHEMA = "does not apply|needs '|exactly one of|needs regular|is required|deepspeed_config|Can't read"


def test_the_schema_and_the_loader_agree_on_every_key():
    paths = list(key_paths(st.Config))
    assert len(paths) > 100
    disagreements = []
    for path in paths:
        for value in VALUES:
            for key in reversed(path):
                value = {key: value}
            try:
                load_config([BASE, value])
                loads = True
            except st.UsageError as error:
                if re.search(BEYOND_A_SCHEMA, str(error)):
                    continue
                loads = False
            if VALIDATOR.is_valid(value) != loads:
                disagreements.append((value, loads))
    assert disagreements == []


@pytest.mark.parametrize(
    ("options", "name", "pointer"),
    [
        ([], "config.json", r'"\$schema": "(.*)"'),
        (["--format", "yaml"], "config.yaml", r"\A# yaml-language-server: \$schema=(.*)"),
    ],
)
def test_init_wires_the_schema_up(options, name, pointer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["init", ".", *options]) == 0
    text = Path(name).read_text()
    assert json.loads(Path(re.search(pointer, text)[1]).read_text()) == SCHEMA
    values = YAML(typ="safe").load(text)
    assert complaints(values) == []
    assert st.Config(**values).steps == 300
    assert f"config={tmp_path / name}\n" in Path("train.sbatch").read_text()
    # Into the project's own folder, where the run takes the place of a config.json.
    assert st.train([name, {"steps": 2, "output_dir": "."}]).step == 2
    assert "$schema" not in Path("config.json").read_text()
