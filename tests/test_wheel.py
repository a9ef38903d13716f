"""The wheel works where the checkout is out of reach. Nothing here uses the network."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from harness import ROOT, checkpoints, distance, rows, weights
from toy import config, train

pytestmark = pytest.mark.slow


def run(*words, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"
    done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_tracked_files(target):
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        if (ROOT / name).exists():  # it may be deleted and not yet committed
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)


def modules_in(package):
    return {path.relative_to(package) for path in package.rglob("*.py")}


def test_the_installed_wheel_trains_on_two_ranks(tmp_path):
    source, home, work = tmp_path / "source", tmp_path / "venv", tmp_path / "work"
    copy_tracked_files(source)
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-index", "--no-deps", "--no-build-isolation", source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("scaletrain-*.whl")
    modules = modules_in(source / "scaletrain")
    shutil.rmtree(source)

    venv.create(home, symlinks=True)
    python = home / "bin/python"
    run(*pip, "--python", python, "install", "--no-index", "--no-deps", wheel, cwd=tmp_path)
    # Folders in a .pth file lend their packages, but their own .pth files, such as the editable install's, don't run.
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    work.mkdir()
    installed = packages / "scaletrain"
    where = run(python, "-c", "import scaletrain; print(scaletrain.__file__)", cwd=work)
    assert Path(where.strip()) == installed / "__init__.py"
    assert modules_in(installed) == modules and (installed / "py.typed").exists()
    (metadata,) = packages.glob("scaletrain-*.dist-info/METADATA")
    assert re.search(r"^Requires-Dist: ruamel.yaml[^;\n]*$", metadata.read_text(), re.MULTILINE)  # without an extra

    task = (ROOT / "tests/toy.py").read_text()
    (work / "toy.py").write_text(f"{task}\nassert st.__file__ == {where.strip()!r}\n")  # on each rank too
    YAML().dump(config("run", task="toy.py:Toy", steps=3), work / "toy.yaml")
    output = run(home / "bin/scaletrain", "train", "toy.yaml", "--nproc", "2", cwd=work)
    assert "ddp on 2 rank(s)" in output
    assert [row["step"] for row in rows(work / "run")] == [1, 2, 3]
    assert checkpoints(work / "run") == ["step-00000003"]
    train(tmp_path / "from the checkout", steps=3)
    assert distance(weights(work / "run"), weights(tmp_path / "from the checkout")) < 1e-5
