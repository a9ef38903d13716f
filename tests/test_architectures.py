"""Other libraries' models train as in plain torch when sharded, and move between here and their library."""

import pytest
import torch
from peft import PeftModel
from thinning import matrix

import jobs
import scaletrain as st
from architectures import LOSSES, Architecture, dit, llama, qwen3_moe, unet, vit
from harness import JobTask, distance, initial, train_job, weights
from scaletrain.cli import main

STEPS = 2
SHARDED = ["fsdp", "zero2", "zero3"]


def reopen(job, folder):
    module = job.build()["net"]
    if isinstance(module, PeftModel):
        torch.manual_seed(1)  # the job's, for the same base model
        base = llama()
        torch.manual_seed(2)
        return PeftModel.from_pretrained(base, folder)
    reopened, report = type(module).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return reopened


def by_key(module):
    return jobs.named_weights(jobs.Job(), {"net": module})


@pytest.mark.parametrize(("builder", "backend"), matrix(list(LOSSES), SHARDED, also=[(dit, "fsdp")]))
def test_it_trains_as_in_plain_torch_and_its_library_opens_the_export(ranks, tmp_path, builder, backend):
    job = Architecture(builder=builder)
    ranks(2).run(train_job, job, tmp_path / "run", backend, steps=STEPS)
    expected = jobs.plain_loop(job, steps=STEPS)[0]
    assert distance(expected, initial(job)) > 1e-4
    assert distance(weights(tmp_path / "run"), expected) < 1e-5
    shards = ["--max-shard-size", "4kB"] if backend == "zero3" else []
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), *shards]) == 0
    assert distance(by_key(reopen(job, tmp_path / "out/net")), expected) < 1e-5


class FromFolder(JobTask):
    def models(self):
        return {"net": st.Model(self.job.builder, meta=True, weights=self.job.folder)}


@pytest.mark.parametrize(("builder", "backend"), [(qwen3_moe, "fsdp"), (vit, "zero3"), (unet, "zero2")])
def test_what_its_library_saved_fills_a_sharded_meta_model(ranks, tmp_path, builder, backend):
    job = Architecture(builder=builder, folder=tmp_path / "saved")
    job.build()["net"].save_pretrained(job.folder, max_shard_size="10KB")
    ranks(2).run(train_job, job, tmp_path / "run", backend, task=FromFolder, steps=STEPS)
    assert distance(weights(tmp_path / "run"), jobs.plain_loop(Architecture(builder=builder), steps=STEPS)[0]) < 1e-5
