"""DeepSpeed's JSON files and Accelerate's settings fill gaps in our config, and conflicts name both sides."""

import argparse
import json
import math
import os
from unittest.mock import patch

import pytest
import torch
from thinning import thinned

import jobs
import scaletrain as st
from harness import ROOT, distance, rows, train_job, weights
from scaletrain.config.loading import load_config, to_json
from toy import train

BASE = {"output_dir": "unused", "steps": 10, "batch_size": 32}
STAGE_2 = {"zero_optimization": {"stage": 2}}
PUBLIC = ROOT.parent / "shared/data"


@pytest.fixture
def load(tmp_path):
    def load(theirs, ranks=2, base=BASE, **ours):
        (path := tmp_path / "ds.json").write_text(json.dumps(STAGE_2 | theirs))
        backend = {"deepspeed_config": str(path)} | ours.pop("backend", {})
        return load_config(base | ours | {"backend": backend}, ranks=ranks)

    return load


def test_auto_takes_our_values_and_never_clips_by_itself(load):
    theirs = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    theirs |= {"bf16": {"enabled": "auto"}, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    config = load(theirs, micro_batch_size=1, precision="bf16", optimizer={"lr": 0.5})
    assert (config.backend.name, config.micro_batch_size, config.precision) == ("zero2", 1, "bf16")
    assert (config.optimizer.lr, config.optimizer.clip_norm) == (0.5, None)


def test_concrete_values_are_adopted(load):
    theirs = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 3e0,
        "gradient_clipping": 0.5,
        "fp16": {"enabled": True, "initial_scale_power": 10, "hysteresis": 2, "loss_scale": 0},
        "optimizer": {"type": "Adam", "params": {"lr": 1.0, "betas": [0.8, 0.9], "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 0.01, "total_num_steps": 2e3}},
        "zero_optimization": {"stage": 3, "cpu_offload": True, "reduce_bucket_size": 5e8},
        "flops_profiler": {"enabled": False, "profile_step": 1},
    }
    config = load(theirs, base={"output_dir": "unused"})
    assert (config.batch_size, config.micro_batch_size, config.steps, config.precision) == (24, 4, 2000, "fp16")
    assert (config.backend.name, config.backend.offload_parameters) == ("zero3-offload", False)
    assert (config.optimizer.type, config.optimizer.clip_norm) == ("AdamW", 0.5)
    assert config.optimizer.arguments() == {"lr": 0.01, "betas": [0.8, 0.9], "weight_decay": 0.1}
    assert (config.loss_scale.initial, config.loss_scale.hysteresis) == (1024, 2)
    assert to_json(load_config(to_json(config), ranks=2)) == to_json(config)  # a run's config.json runs again


@pytest.mark.parametrize(
    ("theirs", "ours", "words"),
    [
        (
            {"gradient_accumulation_steps": 16},
            {"micro_batch_size": 16},
            ["steps in", "is 16", "accumulation of 1 on 2"],
        ),
        ({"train_batch_size": 64}, {}, ["train_batch_size in", "is 64", "batch_size is 32"]),
        ({"gradient_clipping": 1.0}, {"optimizer": {"clip_norm": 2}}, ["gradient_clipping", "1.0", "clip_norm is 2"]),
        ({"fp16": {"enabled": True}}, {"precision": "bf16"}, ["fp16.enabled", 'precision is "bf16"']),
        ({"bf16": {"enabled": False}}, {"precision": "bf16"}, ["bf16.enabled", "false", 'precision is "bf16"']),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, {}, ["bf16.enabled", "fp16.enabled"]),
        ({}, {"backend": {"name": "fsdp"}}, ["zero_optimization.stage", 'backend is "fsdp"']),
        ({"optimizer": {"type": "SGD"}}, {"optimizer": {"type": "Adam"}}, ['"SGD"', 'optimizer.type is "Adam"']),
        ({"scheduler": {"type": "WarmupLR"}}, {"optimizer": {"schedule": "cosine"}}, ["WarmupLR", '"cosine"']),
        ({"gradient_clipping": "1.0"}, {}, ["gradient_clipping has the wrong type"]),
        ({"train_batch_size": 1.5}, {}, ["wrong type", "whole number"]),
        ({"fp16": {"enabled": "true"}}, {}, ["fp16.enabled has the wrong type"]),
        ({"fp16": True}, {}, ["fp16 should be an object"]),
        ({"gradient_cliping": 1}, {}, ["Did you mean 'gradient_clipping'"]),
        ({"optimizer": {"type": "OneBitAdam"}}, {}, ["OneBitAdam", "can't honour"]),
        ({"scheduler": {"type": "OneCycle"}}, {}, ["OneCycle", "can't honour"]),
        ({"amp": {"enabled": True}}, {}, ["amp.enabled", "can't honour"]),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, {}, ["zero_quantized_weights"]),
        ({"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}, {}, ['"nvme" is not supported']),
        ({"zero_optimization": {"stage": 4}}, {}, ["0 to 3"]),
    ],
)
def test_conflicts_and_mistakes_are_named(load, theirs, ours, words):
    with pytest.raises(st.UsageError) as raised:
        load(theirs, **ours)
    assert all(word in str(raised.value) for word in words), raised.value


@pytest.mark.parametrize(
    ("switches", "precision"),
    [
        ({"fp16": False}, "fp32"),
        ({"bf16": False}, "fp32"),
        ({"fp16": False, "bf16": False}, "fp32"),
        ({"fp16": False, "bf16": "auto"}, "fp32"),
        ({"fp16": False, "bf16": True}, "bf16"),
        ({"fp16": True, "bf16": False}, "fp16"),
        ({"fp16": "auto", "bf16": "auto"}, "auto"),
        ({}, "auto"),
    ],
)
def test_our_auto_precision_gives_way_to_the_file(load, switches, precision):
    config = load({name: {"enabled": enabled} for name, enabled in switches.items()}, precision="auto")
    assert config.precision == precision
    assert any(note.startswith("precision = ") for note in config._adopted) == (precision != "auto")


@pytest.mark.slow
def test_an_fp16_section_brings_deepspeeds_defaults(load):
    from deepspeed.runtime.precision_config import DeepSpeedFP16Config

    theirs = DeepSpeedFP16Config()
    scale = load({"fp16": {"enabled": True}}).loss_scale
    assert (scale.window, scale.hysteresis) == (theirs.loss_scale_window, theirs.hysteresis)
    assert (scale.initial, scale.minimum) == (2**theirs.initial_scale_power, theirs.min_loss_scale)
    assert load({"fp16": {"enabled": True}}, loss_scale={"window": 7}).loss_scale.window == 7
    assert load({}, precision="fp16").loss_scale == load_config(BASE).loss_scale


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "arguments"), [("WarmupLR", {}), ("WarmupDecayLR", {"total_num_steps": 10})])
def test_the_default_peak_is_deepspeeds(load, kind, arguments):
    from deepspeed.runtime import lr_schedules

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    peak = getattr(lr_schedules, kind)(optimizer, **arguments).max_lrs[0]
    scheduler = {"scheduler": {"type": kind, "params": arguments}}
    config = load(scheduler | {"optimizer": {"type": "SGD", "params": {"lr": 0.3}}})
    assert config.optimizer.lr == peak
    assert to_json(load_config(to_json(config), ranks=2)) == to_json(config)
    assert load(scheduler, optimizer={"lr": 0.5}).optimizer.lr == 0.5


def test_omitted_clipping_is_noted_at_start(load, tmp_path, capsys):
    note = "DeepSpeed itself would clip at 1.0"
    train(tmp_path / "run", backend={"deepspeed_config": {"steps_per_print": 1}})
    output = capsys.readouterr().out
    assert note in output and "clipped at" not in output
    for config in (load({"gradient_clipping": 0}), load({}, optimizer={"clip_norm": 2})):
        assert note not in str(config._adopted)


@pytest.mark.parametrize(
    "theirs",
    [
        {"comms_config": {"comms_logger": {"enabled": True}, "verbose": False}},
        {"monitor_config": {"tensorboard": {"enabled": True, "output_path": "logs"}, "wandb": {"enabled": False}}},
        {"comet": {"enabled": True, "api_key": "a-secret"}},
        {"flops_profiler": {"enabled": True, "profile_step": 1}},
        {"timers": {"throughput": {"enabled": True}}},
        {"wall_clock_breakdown": True},
        {"activation_checkpointing": {"profile": True}},
    ],
    ids=lambda theirs: next(iter(theirs)),
)
def test_keys_that_only_concern_logging_get_a_note(load, theirs):
    config = load(theirs)
    (note,) = [note for note in config._adopted if "own logging" in note]
    assert next(iter(theirs)) in note and "a-secret" not in json.dumps(to_json(config))
    assert "own logging" not in str(load({"wall_clock_breakdown": False, "wandb": {"enabled": False}})._adopted)


def test_cpu_checkpointing_is_checkpointing_with_offload(load):
    theirs = {"activation_checkpointing": {"cpu_checkpointing": True, "partition_activations": False}}
    config = load(theirs, activation_checkpointing=2)
    assert (config.activation_checkpointing, config.activation_offload) == (2, True)
    assert load(theirs).activation_checkpointing is True
    assert not load({"activation_checkpointing": {"cpu_checkpointing": False}}).activation_offload


def test_a_later_backend_replaces_the_file_and_the_reverse():
    file = {"backend": {"deepspeed_config": STAGE_2}}
    assert load_config([BASE | {"backend": "fsdp"}, file]).backend.name == "zero2"
    assert load_config([BASE | file, {"backend": {"name": "fsdp"}}]).backend.deepspeed_config is None


def test_the_schedule_is_deepspeeds_own_curve(tmp_path):
    arguments = {"warmup_min_lr": 0.01, "warmup_max_lr": 0.05, "warmup_num_steps": 4}
    train(
        tmp_path, steps=9, backend={"deepspeed_config": {"scheduler": {"type": "WarmupDecayLR", "params": arguments}}}
    )
    heights = [math.log(step + 1) / math.log(4) if step < 4 else (9 - step) / 5 for step in range(9)]
    assert [row["net/lr"] for row in rows(tmp_path)] == pytest.approx([0.01 + 0.04 * height for height in heights])


def test_the_loss_scale_follows_the_file(tmp_path):
    fp16 = {"enabled": True, "initial_scale_power": 30, "hysteresis": 2}
    for stop in (1, 4):
        train(tmp_path / "falling", stop_at_step=stop, backend={"deepspeed_config": {"fp16": fp16}})
    assert [row["net/loss_scale"] for row in rows(tmp_path / "falling")] == [2**30, 2**30, 2**29, 2**28]
    fp16 = {"enabled": True, "loss_scale": 8, "loss_scale_window": 1}
    train(tmp_path / "fixed", backend={"deepspeed_config": {"fp16": fp16}})
    assert {row["net/loss_scale"] for row in rows(tmp_path / "fixed")} == {8}


@pytest.mark.parametrize(
    "zero",
    [
        {"stage": 1, "overlap_comm": True, "allgather_bucket_size": 2e2, "reduce_scatter": False},
        {"stage": 1, "contiguous_gradients": False, "allgather_partitions": False, "round_robin_gradients": True},
        {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 5e2, "use_multi_rank_bucket_allreduce": False},
        {"stage": 2, "contiguous_gradients": False, "reduce_scatter": False},
        {"stage": 2, "cpu_offload": True, "round_robin_gradients": True, "contiguous_gradients": False},
        {"stage": 3, "overlap_comm": True, "sub_group_size": 1e9, "stage3_param_persistence_threshold": 1e4},
        {"stage": 3, "contiguous_gradients": False, "reduce_scatter": False, "memory_efficient_linear": False},
        {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "max_live_parameters": 10},
    ],
    ids=lambda zero: "-".join(map(str, [zero["stage"], *list(zero)[1:3]])),
)
def test_tuning_keys_reach_deepspeed_and_change_no_result(ranks, tmp_path, zero):
    given = ranks(2).run(engine_settings, tmp_path, zero)[0]
    assert all(given[key] == value for key, value in zero.items() if key in given and not isinstance(value, dict))
    assert len(given.keys() & zero.keys()) > 1
    assert distance(weights(tmp_path), jobs.plain_loop(jobs.LanguageModel())[0]) < 1e-5


def engine_settings(folder, zero):
    import deepspeed

    with patch.object(deepspeed, "initialize", wraps=deepspeed.initialize) as initialize:
        for stop in (3, 6):
            train_job(
                jobs.LanguageModel(), folder, {"deepspeed_config": {"zero_optimization": zero}}, stop_at_step=stop
            )
    return initialize.call_args.kwargs["config"]["zero_optimization"]


def launcher_environment(*flags):
    """What the real `accelerate launch` would add to its ranks' environment."""
    from accelerate.commands import launch

    found = {}

    def keep(arguments: argparse.Namespace):
        prepare = launch.prepare_deepspeed_cmd_env if arguments.use_deepspeed else launch.prepare_multi_gpu_env
        result = prepare(arguments)
        found.update(result[1] if arguments.use_deepspeed else result)

    with patch.multiple(launch, multi_gpu_launcher=keep, deepspeed_launcher=keep):
        words = [*map(str, flags), "--num_processes", "2", "--main_process_port", "0", "script.py"]
        launch.launch_command(launch.launch_command_parser().parse_args(words))
    return {name: value for name, value in found.items() if name.startswith(("ACCELERATE_", "FSDP_", "PARALLELISM_"))}


def launched(flags, **ours):
    with patch.dict(os.environ, launcher_environment(*flags.split())):
        return load_config(BASE | ours, ranks=2)


@pytest.mark.parametrize(
    ("flags", "ours", "expected"),
    [
        ("--multi_gpu", {"backend": "zero3", "precision": "bf16"}, {"name": "zero3", "precision": "bf16"}),
        ("--multi_gpu --mixed_precision fp16", {"precision": "auto"}, {"name": "ddp", "precision": "fp16"}),
        ("--multi_gpu --dynamo_backend inductor", {}, {"compile": True}),
        (
            "--multi_gpu --dynamo_backend inductor --dynamo_mode max-autotune "
            "--dynamo_use_fullgraph --dynamo_use_dynamic",
            {},
            {
                "mode": "max-autotune-no-cudagraphs",
                "fullgraph": True,
                "dynamic": True,
            },
        ),
        ("--use_fsdp", {}, {"name": "fsdp", "reshard_after_forward": True}),
        ("--use_fsdp", {"backend": "hsdp"}, {"name": "hsdp"}),
        ("--use_fsdp --fsdp_sharding_strategy SHARD_GRAD_OP", {}, {"name": "fsdp", "reshard_after_forward": False}),
        ("--use_fsdp --fsdp_sharding_strategy 3", {}, {"name": "ddp"}),
        ("--use_fsdp --fsdp_reshard_after_forward HYBRID_SHARD", {}, {"name": "hsdp"}),
        ("--use_fsdp --fsdp_version 2 --fsdp_reshard_after_forward false", {}, {"reshard_after_forward": False}),
        ("--use_fsdp --fsdp_offload_params true", {}, {"name": "fsdp-offload"}),
        ("--use_fsdp --fsdp_activation_checkpointing true", {}, {"activation_checkpointing": True}),
        (
            "--use_fsdp --fsdp_version 2 --fsdp_activation_checkpointing true "
            "--fsdp_activation_checkpointing_offload true",
            {},
            {"activation_checkpointing": True, "activation_offload": True},
        ),
        ("--use_fsdp --fsdp_transformer_layer_cls_to_wrap A,B", {}, {"blocks": ["A", "B"]}),
        ("--use_deepspeed", {}, {"name": "zero2"}),
        ("--use_deepspeed", {"backend": "zero3"}, {"name": "zero3"}),
        ("--use_deepspeed --zero_stage 2 --offload_optimizer_device cpu", {}, {"name": "zero2-offload"}),
        ("--use_deepspeed --gradient_accumulation_steps 4", {}, {"micro_batch_size": 4}),
    ],
)
def test_the_launchers_settings_are_adopted(flags, ours, expected):
    config = to_json(launched(flags, **ours))
    assert {key: (config | config["backend"] | config["compile_options"])[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("flags", "ours", "message"),
    [
        ("--use_fsdp", {"backend": "zero2"}, 'asks for FSDP, but the config.s backend is "zero2"'),
        ("--use_deepspeed --zero_stage 3", {"backend": "zero2"}, 'zero_stage is 3, but .* "zero2"'),
        ("--multi_gpu --mixed_precision fp16", {"precision": "fp32"}, 'mixed_precision is fp16, but .* "fp32"'),
        (
            "--use_deepspeed --gradient_accumulation_steps 16",
            {"micro_batch_size": 16},
            "is 16, but .*accumulation of 1",
        ),
        (
            "--use_deepspeed --gradient_accumulation_steps 16",
            {"backend": {"deepspeed_config": STAGE_2 | {"gradient_accumulation_steps": 1}}},
            "in deepspeed_config is 1, but the launcher.s gradient_accumulation_steps is 16",
        ),
        ("--use_deepspeed --zero_stage 3 --offload_optimizer_device nvme", {}, "nvme"),
    ],
)
def test_a_conflict_with_the_launcher_names_both(flags, ours, message):
    with pytest.raises(st.UsageError, match=message):
        launched(flags, **ours)


AXES = "--use_fsdp --fsdp_version 2 --use_parallelism_config --parallelism_config_"


@pytest.mark.parametrize(
    ("flags", "backend", "context", "tensor"),
    [
        ("tp_size 2", "fsdp", 1, 2),
        ("cp_size 2", "fsdp", 2, 1),
        ("sp_size 2", "fsdp", 2, 1),
        ("dp_shard_size 2", "fsdp", 1, 1),
        ("dp_replicate_size 2 --parallelism_config_tp_size 2", "hsdp", 1, 2),
    ],
)
def test_a_parallelism_config_is_adopted(flags, backend, context, tensor):
    config = launched(AXES + flags)
    assert (config.backend.name, config.parallel.context, config.parallel.tensor) == (backend, context, tensor)
    assert config.backend.group_size == {"fsdp": None, "hsdp": 2}[backend]


def test_a_parallelism_config_must_agree_with_ours():
    with pytest.raises(st.UsageError, match=r"parallelism_config_cp_size is 2, but the config's parallel.context is 4"):
        launched(AXES + "cp_size 2", parallel={"context": 4})


def test_a_group_counts_as_one_rank_in_deepspeeds_batch_size(load):
    theirs = {"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 5}
    config = load(theirs, ranks=8, base={"output_dir": "unused", "steps": 1}, parallel={"context": 4})
    assert config.batch_size == 3 * 5 * 2


def test_blocks_by_name(tmp_path, capsys):
    train(tmp_path / "named", blocks="Tanh")
    assert "1 blocks" in capsys.readouterr().out
    with pytest.raises(st.UsageError, match="Did you mean 'Linear'"):
        train(tmp_path / "absent", blocks=["Linaer"])


def train_gpt(folder, environment, layer):
    small = {"task_args": {"layers": 2, "width": 16, "context": 8, "text": str(folder / "text")}, "steps": 3}
    with patch.dict(os.environ, environment):
        return st.train([ROOT / "configs/gpt.json", small | {"output_dir": folder / "run"}, layer])


PUBLIC_FILES = sorted([*PUBLIC.glob("deepspeed/*"), *PUBLIC.glob("accelerate/*")])


@pytest.mark.parametrize("path", thinned(PUBLIC_FILES, PUBLIC_FILES[::2]), ids=lambda p: p.name)
def test_public_files_train_the_gpt_recipe(ranks, tmp_path, path):
    """They are not part of the project, so this runs only where they lie beside it."""
    (tmp_path / "text").write_text("to be or not to be " * 20)
    environment, layer = {}, {"backend": {"deepspeed_config": str(path)}}
    if path.suffix == ".yaml":
        flags = ["--deepspeed_config_file", PUBLIC / "deepspeed/accelerate-zero1.json"] * ("deepspeed" in path.name)
        environment, layer = launcher_environment("--config_file", path, *flags), {}
    assert ranks(2).run(train_gpt, tmp_path, environment, layer)[0].metrics["val/loss"] < math.log(256) + 0.1
    assert "adopted" in ranks(2).output
