"""The same text work through other frameworks, each as its own documentation has it."""

import logging
import tempfile
import warnings

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

from common import forget_accelerate
from work import Text


def accelerate_loop(work: Text) -> None:
    forget_accelerate()
    precision = work.options.precision.replace("fp32", "no")
    accelerator = Accelerator(
        cpu=work.device.type == "cpu", gradient_accumulation_steps=work.rounds, mixed_precision=precision
    )
    model = work.build().to(work.device)
    loader = DataLoader(work.examples, work.options.micro, collate_fn=work.collate, num_workers=work.workers)
    model, optimizer, loader = accelerator.prepare(model, work.optimizer(model, fused=None), loader)
    for index, batch in enumerate(loader):
        if index % work.rounds == 0:
            work.tick()
        with accelerator.accumulate(model):
            accelerator.backward(work.loss(model, batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    forget_accelerate()


def hf_trainer(work: Text, grouped: bool = False) -> None:
    """Grouping by length reorders the data, so that run's batches are other ones."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            work.tick()

    class WithLoss(Trainer):
        def compute_loss(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor], **_: object) -> torch.Tensor:
            return work.loss(model, inputs["input_ids"])

    forget_accelerate()
    model, options = work.build(), work.options
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=work.steps,
            per_device_train_batch_size=options.micro,
            gradient_accumulation_steps=work.rounds,
            learning_rate=options.lr,
            weight_decay=0.01,
            lr_scheduler_type="constant",
            train_sampling_strategy="group_by_length" if grouped else "sequential",
            bf16=options.precision == "bf16",
            use_cpu=work.device.type == "cpu",
            ddp_find_unused_parameters=False,
            dataloader_num_workers=work.workers,
            remove_unused_columns=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = WithLoss(
            model,
            arguments,
            lambda examples: {"input_ids": work.collate([example["input_ids"] for example in examples])},
            [{"input_ids": example} for example in work.examples],
            callbacks=[Clock()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    forget_accelerate()


def lightning_trainer(work: Text) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = work.build()

        def on_train_batch_start(self, batch: torch.Tensor, index: int) -> None:
            if index % work.rounds == 0:
                work.tick()

        def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
            return work.loss(self.net, batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer(self, fused=None)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lightning.Trainer(
            accelerator=work.device.type,
            devices=work.world.size,
            strategy="ddp",
            precision="bf16-mixed" if work.options.precision == "bf16" else "32-true",
            max_steps=work.steps,
            accumulate_grad_batches=work.rounds,
            gradient_clip_val=1.0,
            use_distributed_sampler=False,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Module(), work.loader())
