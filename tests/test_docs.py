"""The manual's examples run."""

import re
import runpy

import pytest

from harness import ROOT, examples_in, newest, rows, weights
from scaletrain.config.loading import load_config


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/mixtures.md",
        "docs/spikes.md",
        *(
            f"docs/{name}.md"
            for name in ("tasks", "changing-models", "evaluation", "streams", "migrating", "performance", "branching")
        ),
    ],
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples_in(page, "python"), {"__name__": "__main__"})
    assert list(tmp_path.glob("runs/*/checkpoints/step-*"))
    for run in tmp_path.glob("runs/*"):
        logged = rows(run)
        assert newest(run).name == f"step-{logged[-1]['step']:08d}"
        losses = [value for row in logged for name, value in row.items() if name.endswith("/loss")]
        assert losses and None not in losses  # a loss that is not finite is logged as null
        assert all(tensor.isfinite().all() for tensor in weights(run).values())


def test_the_config_reference_is_up_to_date():
    assert runpy.run_path(ROOT / "docs/generate.py")["generated"]() == (ROOT / "docs/config.md").read_text()


def test_the_example_config_loads(tmp_path):
    (tmp_path / "config.json").write_text(examples_in("docs/config.md", "json"))
    assert load_config(tmp_path / "config.json").backend.name == "zero2-offload"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert re.search(rf"(?im)^#+ {anchor.replace('-', '.')}$", target.read_text()), anchor
