"""One run is handed from launcher to launcher."""

import json
import sys

import pytest
import torch
from thinning import thinned

from harness import ROOT, rows, weights
from namespaces import require
from scaletrain.cluster.port import free_local_port
from scripted import BIN, JOB, assert_finished, config_file, finish, start
from test_parity import low_precision_error, root_mean_square

pytestmark = pytest.mark.slow


@pytest.mark.full  # other tests start ranks through Accelerate, torch's launcher and srun
def test_torchrun_deepspeed_mpirun_and_accelerate(tmp_path):
    require("mpirun", root=False)
    file, port, module = config_file(tmp_path), free_local_port, ["-m", "scaletrain", "train"]
    launchers = {
        "fsdp": [BIN / "torchrun", "--nproc-per-node", 2, "--master-port", port(), *module],
        "zero2": [BIN / "deepspeed", "--num_accelerators", 2, "--master_port", port(), "--module", *module[1:]],
        "ddp-zero1": [ROOT / "launch/mpirun.sh", 2],
        "ddp": [ROOT / "launch/local.sh", 2],
    }
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    for stop, (backend, words) in zip((1, 2, 4, 6), launchers.items(), strict=True):
        options = ["--set", f"backend={backend}", "--set", f"stop_at_step={stop}"]
        code, output = finish(
            start([*words, file, *options], PORT=str(port()), OMPI_MCA_oob_tcp_if_include="lo", **as_root)
        )
        assert code == 0 and output.count(f"backend        {backend} on 2 rank(s)") == 1
    assert_finished(tmp_path)


@pytest.mark.parametrize(("name", "backend"), thinned([("fsdp", "fsdp"), ("deepspeed", "zero3")], [("fsdp", "fsdp")]))
def test_an_accelerate_file_chooses_the_backend_and_the_precision(tmp_path, name, backend):
    job = json.loads((file := config_file(tmp_path)).read_text())
    file.write_text(
        json.dumps({key: value for key, value in job.items() if key not in ("backend", "micro_batch_size")})
    )
    flags = ["--config_file", ROOT / f"launch/accelerate/{name}.yaml", "--gradient_accumulation_steps", 2]
    flags += ["--main_process_port", free_local_port()]
    words = [BIN / "accelerate", "launch", *flags, "-m", "scaletrain", "train", file]
    code, output = finish(start(words))
    assert code == 0 and f"{backend} on 2 rank(s)" in output and ", bf16" in output and "x 2 accumulated" in output
    assert len(rows(tmp_path / "run")) == 6
    exact, autocast_error = low_precision_error(JOB, torch.bfloat16)
    assert 1e-6 < root_mean_square(weights(tmp_path / "run"), exact) <= 2 * autocast_error


def test_doctor(tmp_path):
    (tmp_path / "deepspeed.py").write_text("raise ImportError('broken on purpose')")
    words = [sys.executable, "-m", "scaletrain", "doctor"]
    code, output = finish(start([*words, tmp_path, "--nproc", 2, "--json"]))
    findings = json.loads(output)
    assert code == 0 and set(findings["backends"].values()) == {"ok"} and len(findings["ranks"]) == 2
    assert findings["all_reduce"]["bus_bytes_per_second"] > 0 and findings["folder"]["usable"]
    code, output = finish(start([*words, tmp_path / "absent"], PYTHONPATH=str(tmp_path)))
    assert code == 1 and output.count("broken on purpose") == 5 and "Can't write to" in output
