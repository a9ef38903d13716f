"""A small Llama for context and tensor parallelism. Its right answer is `plain_loop` and `plain_validation`."""

import torch
import torch.nn.functional as F
from torch import nn

import scaletrain as st
from harness import JobTask, train_job
from jobs import EXAMPLES, STEPS, Job, plain_loop

SEQUENCE = ["input_ids", "position_ids", "labels"]
IGNORED = -100


class Llama(Job):
    """Examples have 5 to 23 tokens, of which a prompt of any length has no labels. So some slices count nothing."""

    clip = 4.0
    vocabulary, heads, key_value_heads = 37, 8, 4
    tied = False

    def modules(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=4 * self.heads,
            intermediate_size=44,
            num_hidden_layers=2,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_value_heads,
            max_position_embeddings=64,
            initializer_range=0.2,  # attention is far from uniform, so that a wrong position shows
            tie_word_embeddings=self.tied,
            attn_implementation="sdpa",
            use_cache=False,
        )
        return {"net": LlamaForCausalLM(config)}

    def examples(self):
        return self._examples(EXAMPLES, seed=2)

    def validation(self):
        return self._examples(9, seed=3)

    def _examples(self, number, seed):
        generator = torch.Generator().manual_seed(seed)
        examples = []
        for _ in range(number):
            length = int(torch.randint(5, 24, (), generator=generator))
            tokens = torch.randint(self.vocabulary, (length + 1,), generator=generator)
            labels = tokens[1:].clone()  # shifted here, before anything is sliced
            labels[: int(torch.randint(length, (), generator=generator))] = IGNORED
            examples.append({"input_ids": tokens[:-1], "labels": labels})
        return examples

    def collate(self, examples):
        """Padding follows the tokens, so causal attention needs no mask."""
        tokens = nn.utils.rnn.pad_sequence([example["input_ids"] for example in examples], True)
        labels = nn.utils.rnn.pad_sequence([example["labels"] for example in examples], True, IGNORED)
        positions = torch.arange(tokens.shape[1]).repeat(len(examples), 1)
        return {"input_ids": tokens, "position_ids": positions, "labels": labels}

    def count(self, batch):
        return int((batch["labels"] != IGNORED).sum())

    def logits(self, models, batch):
        return models["net"](input_ids=batch["input_ids"], position_ids=batch["position_ids"]).logits.float()

    def loss(self, models, batch, cache):
        """NaN where there are no labels."""
        return F.cross_entropy(self.logits(models, batch).flatten(0, 1), batch["labels"].flatten())


class LlamaTask(JobTask):
    def data(self):
        job = self.job
        sets = {"train": job.examples(), "val": job.validation()}
        return {name: st.Data(sets[name], shuffle=False, collate=job.collate, sequence=SEQUENCE) for name in sets}

    def count(self, batch):
        return self.job.count and self.job.count(batch)

    def loss(self, batch, ctx):
        return self.job.loss(ctx.models, batch, ctx.cache)


def train_llama(job, folder, backend="fsdp", context=1, tensor=1, task=LlamaTask, **changes):
    return train_job(job, folder, backend, task=task, parallel={"context": context, "tensor": tensor}, **changes)


def plain_validation(job, steps=STEPS):
    """The loss over the whole validation set, with the plain loop's weights."""
    models = job.build()
    trained = plain_loop(job, steps)[0]
    models["net"].load_state_dict({name.removeprefix("net/"): value for name, value in trained.items()})
    with torch.no_grad():
        return job.loss(models, job.collate(job.validation()), {}).item()
