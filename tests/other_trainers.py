"""Trains the first steps of a job in other trainers, and saves as their users do. Nothing here imports scaletrain."""

import os
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from jobs import BATCH, STEPS, Decoder, Gan, Job, LanguageModel, stack

THERE = 3  # steps before the move
ADAMW = {"type": "AdamW", "lr": 0.01, "weight_decay": 0.1}


class Tied(LanguageModel):
    """Tied, frozen, scalar and unused weights, a buffer, two groups, a schedule and clipping."""

    optimizer = ADAMW

    def modules(self):
        net = Decoder(self.width)
        net.register_buffer("tilt", torch.randn(13))
        net.register_forward_hook(lambda module, inputs, logits: logits + module.tilt)
        return {"net": net}


class AllUsed(Tied):
    """DeepSpeed decays a parameter that gets no gradient, and plain torch doesn't."""

    def modules(self):
        modules = super().modules()
        del modules["net"].never_used
        return modules


class Llama(Job):
    """As HF Trainer's defaults train it: linear decay, clipping at 1, and no weight decay for the norms."""

    optimizer, clip, layers = ADAMW, 1.0, 2

    def modules(self):
        import transformers

        sizes = {"vocab_size": 23, "hidden_size": 12, "intermediate_size": 15, "num_hidden_layers": self.layers}
        config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
        config.initializer_range = 0.3
        return {"net": transformers.LlamaForCausalLM(config)}

    def examples(self):
        tokens = torch.randint(23, (23, 6), generator=torch.Generator().manual_seed(2))
        return [{"input_ids": row, "labels": row} for row in tokens]

    def loss(self, models, batch, cache):
        return models["net"](**batch, use_cache=False).loss

    def factor(self, step):
        return 1 - step / STEPS

    def groups(self, named):
        norms = {"params": [p for _, p in named if p.ndim == 1], "weight_decay": 0.0}
        return [{"params": [p for _, p in named if p.ndim > 1]}, norms]

    def settings(self):
        return super().settings() | {"schedule": "linear", "groups": [{"match": "*", "ndim": 1, "weight_decay": 0.0}]}


class Lora(Llama):
    def modules(self):
        return {"net": self.adapted(super().modules()["net"])}

    def adapted(self, base):
        import peft

        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        config.init_lora_weights = False
        return peft.get_peft_model(base, config)

    def settings(self):
        return super().settings() | {"groups": []}


class TwoPlayers(Gan):
    optimizer, frozen = ADAMW, ()

    def modules(self):
        return {"g": stack(5, 5), "d": stack(5, 1)}

    def updates(self, step):
        return [(["g"], self.generator_loss), (["d"], self.critic_loss)]

    def generator_loss(self, models, batch, cache):
        fake = models["g"](batch["z"])
        cache["fake"] = fake.detach()
        return F.softplus(-models["d"](fake)).mean()


def batch_of(job, step):
    """Every rank there takes the whole batch, so that their mean is the plain loop's gradient."""
    return job.collate(job.examples()[step * BATCH : (step + 1) * BATCH])


def optimizer_for(job, model, frozen_too=False, named=False):
    parameters = [(name, p) for name, p in model.named_parameters() if frozen_too or p.requires_grad]
    groups = job.groups(parameters)
    if named:
        names = {p: name for name, p in parameters}
        groups = [group | {"params": [(names[p], p) for p in reversed(group["params"])]} for group in groups]
    arguments = {key: value for key, value in job.optimizer.items() if key != "type"}
    return getattr(torch.optim, job.optimizer["type"])(groups, **arguments)


def scheduler_for(job, optimizer, calls_a_step=1):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda calls: job.factor(calls // calls_a_step))


def train_by_hand(job, models, optimizers, schedulers=()):
    for step in range(THERE):
        cache = {}
        for (name,), loss in job.updates(step):
            optimizers[name].zero_grad()
            loss(models, batch_of(job, step), cache).backward()
            if job.clip:
                nn.utils.clip_grad_norm_(models[name].parameters(), job.clip)
            optimizers[name].step()
        for scheduler in schedulers:
            scheduler.step()


def by_hand(job, folder, **options):
    """One torch file, with DDP's and torch.compile's prefixes."""
    net = job.build()["net"]
    optimizer = optimizer_for(job, net, **options)
    train_by_hand(job, {"net": net}, {"net": optimizer}, [scheduler_for(job, optimizer)])
    weights = {f"module._orig_mod.{name}": value for name, value in net.state_dict().items()}
    torch.save({"model": weights, "optimizer": optimizer.state_dict(), "step": THERE}, Path(folder, "last.pt"))
    return Path(folder, "last.pt")


def hf_trainer(job, folder, **changes):
    import transformers

    forget_accelerate()
    if "deepspeed" in changes:  # without GPUs, Accelerate then gives every rank the whole of each batch
        import_deepspeed()
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=STEPS,
        save_steps=THERE,
        per_device_train_batch_size=BATCH,
        learning_rate=job.optimizer["lr"],
        weight_decay=job.optimizer["weight_decay"],
        train_sampling_strategy="sequential",
        use_cpu="deepspeed" not in changes,
        disable_tqdm=True,
        report_to=[],
        **changes,
    )

    class Stop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **others):
            control.should_training_stop = True

    transformers.Trainer(job.build()["net"], arguments, train_dataset=job.examples(), callbacks=[Stop()]).train()
    return Path(folder, f"checkpoint-{THERE}")


def forget_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def accelerate(job, folder, **options):
    from accelerate import Accelerator

    forget_accelerate()
    accelerator = Accelerator(cpu=True)
    models, optimizers, schedulers = job.build(), {}, []
    for name, model in models.items():
        optimizer = optimizer_for(job, model, frozen_too=True)
        scheduler = scheduler_for(job, optimizer, accelerator.num_processes)
        models[name], optimizers[name], scheduler = accelerator.prepare(model, optimizer, scheduler)
        schedulers.append(scheduler)
    train_by_hand(job, models, optimizers, schedulers)
    accelerator.save_state(str(Path(folder, "state")), **options)
    accelerator.wait_for_everyone()
    return Path(folder, "state")


def lightning(job, folder, attributes=None):
    """`attributes` names the LightningModule's attribute for each model. It saves in the middle of an epoch."""
    import lightning as L

    attributes = attributes or {"net": "model"}

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"data": Path("data"), "activation": nn.GELU})
            self.models = job.build()
            for name, attribute in attributes.items():
                self.add_module(attribute, self.models[name])
            self.criterion = nn.CrossEntropyLoss(torch.ones(3))
            self.automatic_optimization = len(attributes) == 1

        def configure_optimizers(self):
            optimizers = [optimizer_for(job, model) for model in self.models.values()]
            return optimizers, [{"scheduler": scheduler_for(job, optimizers[0]), "interval": "step"}]

        def training_step(self, batch, index):
            if self.automatic_optimization:
                return job.loss(self.models, batch, {})
            cache = {}
            for ((name,), loss), optimizer in zip(job.updates(index), self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss(self.models, batch, cache))
                nn.utils.clip_grad_norm_(self.models[name].parameters(), job.clip)
                optimizer.step()

    module = Module()
    saving = L.pytorch.callbacks.ModelCheckpoint(folder, "moved", every_n_train_steps=THERE * len(attributes))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    clip = job.clip if module.automatic_optimization else None
    trainer = L.Trainer(max_steps=THERE * len(attributes), callbacks=[saving], gradient_clip_val=clip, **quiet)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer.fit(module, torch.utils.data.DataLoader(job.examples(), BATCH, collate_fn=job.collate))
    return Path(folder, "moved.ckpt")


def join_ranks():
    if "RANK" not in os.environ:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    elif not dist.is_initialized():
        dist.init_process_group("gloo")


def import_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which takes minutes to build
    join_ranks()
    return deepspeed


def zero(job, folder, stage=2, bf16=False, cpu_adam=False, saving=None, **settings):
    deepspeed = import_deepspeed()
    net = job.build()["net"]
    optimizer = optimizer_for(job, net)
    if cpu_adam:
        groups = [{key: group[key] for key in ("params", "lr", "weight_decay")} for group in optimizer.param_groups]
        optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(groups)
        settings["offload_optimizer"] = {"device": "cpu"}
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": job.clip or 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, **settings},
        "zero_allow_untested_optimizer": True,
        "bf16": {"enabled": bf16},
    }
    scheduler = scheduler_for(job, optimizer)
    engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    for step in range(THERE):
        engine.backward(job.loss({"net": engine}, batch_of(job, step), {}))
        engine.step()
    engine.save_checkpoint(str(folder), **(saving or {}))
    return Path(folder)


def sharded(job):
    """The model under FSDP, with its optimizer and scheduler, after the first steps."""
    from torch.distributed.fsdp import fully_shard

    join_ranks()
    net = job.build()["net"]
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for block in net.model.layers:
        fully_shard(block, mesh=mesh)
    fully_shard(net, mesh=mesh)
    optimizer = optimizer_for(job, net)
    scheduler = scheduler_for(job, optimizer)
    train_by_hand(job, {"net": net}, {"net": optimizer}, [scheduler])
    return net, optimizer, scheduler


def distributed(job, folder, flat=False, beside=None):
    """As in torch's tutorial: without a step, unless one is `beside` the app."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    net, optimizer, scheduler = sharded(job)
    weights, state = get_state_dict(net, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flat))
    app = {"model": weights, "optim": state, "scheduler": scheduler.state_dict()}
    dcp.save({"app": app} | (beside or {}), checkpoint_id=Path(folder, "step-3"))
    return Path(folder, "step-3")


def accelerate_fsdp(job, folder, kind):
    """Accelerate ignores its FSDP plugin without a GPU, so this calls what its `save_state` then would."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

    forget_accelerate()
    accelerator = Accelerator(cpu=True)
    net, optimizer, _ = sharded(job)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    save_fsdp_model(plugin, accelerator, net, str(folder))
    save_fsdp_optimizer(plugin, accelerator, optimizer, net, str(folder))
    accelerator.save_state(str(folder))
    accelerator.wait_for_everyone()
    return Path(folder)


def lightning_sharded(job, folder, strategy):
    """Lightning's DeepSpeed and FSDP strategies refuse a CPU. This saves a Trainer's state as their code does."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    rest = torch.load(lightning(job, Path(folder, "plain")), weights_only=False)
    del rest["state_dict"], rest["optimizer_states"]
    path = Path(folder, "last.ckpt")
    if strategy == "deepspeed":
        return zero(job, path, saving={"client_state": rest, "tag": "checkpoint"})
    net, optimizer, _ = sharded(job)
    weights, state = get_state_dict(nn.ModuleDict({"net": net}), optimizer)
    dcp.save({"model": weights, "optimizer_0": state}, checkpoint_id=path)
    torch.save(rest, path / "meta.pt")
    return path


def accelerate_deepspeed(job, folder):
    from accelerate import Accelerator, DeepSpeedPlugin

    import_deepspeed()
    forget_accelerate()
    config = {"train_micro_batch_size_per_gpu": BATCH, "gradient_clipping": job.clip, "gradient_accumulation_steps": 1}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 1000}
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    net = job.build()["net"]
    optimizer = optimizer_for(job, net)
    scheduler = scheduler_for(job, optimizer, accelerator.num_processes)
    engine, optimizer, scheduler = accelerator.prepare(net, optimizer, scheduler)
    for step in range(THERE):
        accelerator.backward(job.loss({"net": engine}, batch_of(job, step), {}))
        scheduler.step()
    accelerator.save_state(str(folder))
    return Path(folder)
