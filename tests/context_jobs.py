"""Models, masks and losses for context parallelism: those that it must get right, and those that it must refuse."""

import torch
import torch.nn.functional as F
from parallel_jobs import IGNORED, Llama, LlamaTask, train_llama
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

import scaletrain as st

WIDTH, HEADS = 16, 4
SMALL = {"vocab_size": Llama.vocabulary, "hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": HEADS, "max_position_embeddings": 64, "initializer_range": 0.2}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
GPT2 = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


class SequenceTask(LlamaTask):
    """The job names the keys to cut."""

    def data(self):
        sets = {"train": self.job.examples(), "val": self.job.validation()}
        settings = {"shuffle": False, "collate": self.job.collate, "sequence": self.job.sequence}
        return {name: st.Data(examples, **settings) for name, examples in sets.items()}


def train(job, folder, backend="ddp", context=4, task=SequenceTask, **changes):
    return train_llama(job, folder, backend, context, task=task, **changes)


class Family(Llama):
    """A transformers model. It gets those of its arguments that are in `inputs`."""

    family, changes, auto = "llama", {"num_key_value_heads": 2}, "AutoModelForCausalLM"
    inputs = ("input_ids",)
    sequence = ("input_ids", "labels")
    padding = "right"
    reentrant = None  # for transformers' own gradient checkpointing

    def modules(self):
        import transformers

        config = transformers.AutoConfig.for_model(self.family, **(SMALL | self.changes))
        model = getattr(transformers, self.auto).from_config(config)
        if self.reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": self.reentrant})
        return {"net": model}

    def collate(self, examples):
        def padded(rows, value=0):
            return pad_sequence(rows, True, value, self.padding)

        tokens = [example["input_ids"] for example in examples]
        return {
            "input_ids": padded(tokens),
            "labels": padded([example["labels"] for example in examples], IGNORED),
            "attention_mask": padded([torch.ones_like(row) for row in tokens]),
            "position_ids": padded([torch.arange(len(row)) for row in tokens]),
        }

    def logits(self, models, batch):
        return models["net"](**{key: batch[key] for key in self.inputs}).logits.float()


class Packed(Family):
    inputs = ("input_ids", "position_ids")
    sequence = (*inputs, "labels")

    def collate(self, examples):
        batch = {key: torch.cat([example[key] for example in examples])[None] for key in examples[0]}
        return batch | {"position_ids": torch.cat([torch.arange(len(one["labels"])) for one in examples])[None]}


class OneLength(Family):
    """No label is ignored, and there is no count. 4 doesn't divide the length."""

    count, length = None, 19

    def _examples(self, number, seed):
        tokens = torch.randint(self.vocabulary, (number, self.length + 1), generator=torch.manual_seed(seed))
        return [{"input_ids": row[:-1], "labels": row[1:]} for row in tokens]


class Short(Family):
    """From 1 to 10 positions, so that some micro-batches can't be cut."""

    def _examples(self, number, seed):
        examples = super()._examples(number, seed)
        return [{key: row[-1 - place // 2 % 10 :] for key, row in one.items()} for place, one in enumerate(examples)]


class MaskedMean(Family):
    def loss(self, models, batch, cache):
        """Its gradient is NaN too where there are no labels."""
        losses = F.cross_entropy(self.logits(models, batch).transpose(1, 2), batch["labels"], reduction="none")
        labelled = batch["labels"] != IGNORED
        return (losses * labelled).sum() / labelled.sum()


class CountsItsMask(Family):
    """Padding is all that has no label."""

    inputs = ("input_ids", "attention_mask")
    sequence = (*inputs, "labels")

    def _examples(self, number, seed):
        return [example | {"labels": example["input_ids"].roll(-1)} for example in super()._examples(number, seed)]

    def count(self, batch):
        return int(batch["attention_mask"].sum())


class KeepsLogits(OneLength):
    """It fills the cache, and the first ignored labels come late: in the second step, and last in validation."""

    count = Llama.count

    def _examples(self, number, seed):
        examples = super()._examples(number, seed)
        examples[8]["labels"] = examples[8]["labels"].masked_fill(torch.arange(self.length) < 12, IGNORED)
        return examples

    def loss(self, models, batch, cache):
        cache["logits"] = logits = self.logits(models, batch)
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


class OwnLoss(Family):
    """The model computes the loss, from labels that collate has shifted."""

    sequence = ("input_ids", "labels", "shift_labels")

    def collate(self, examples):
        batch = super().collate(examples)
        return batch | {"shift_labels": batch["labels"]}

    def loss(self, models, batch, cache):
        return models["net"](**{key: batch[key] for key in self.sequence}).loss


def loss_of_the_model(models, batch, cache):
    return models["net"](**batch).loss


class ModelShifts(Family):
    """As in transformers' own examples."""

    sequence = ("input_ids", "attention_mask", "labels")
    loss = staticmethod(loss_of_the_model)

    def collate(self, examples):
        return {key: value for key, value in super().collate(examples).items() if key in self.sequence}

    def count(self, batch):
        return int((batch["labels"][:, 1:] != IGNORED).sum())


class Tokenized(ModelShifts, Short):
    """Its micro-batches are what a tokenizer returns. The first are too short to cut, and some have no labels."""

    def collate(self, examples):
        from transformers import BatchEncoding

        return BatchEncoding(super().collate(examples))


class OtherLossFunction(ModelShifts):
    def modules(self):
        models = super().modules()
        models["net"].loss_function = lambda logits, labels, **_: F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return models


class Chunked(Family):
    def loss(self, models, batch, cache):
        hidden = models["net"].model(input_ids=batch["input_ids"]).last_hidden_state
        return st.chunked_cross_entropy(hidden, models["net"].lm_head.weight, batch["labels"])


class OwnLogits(Family):
    def loss(self, models, batch, cache):
        hidden = models["net"].model(input_ids=batch["input_ids"]).last_hidden_state
        return F.cross_entropy(F.linear(hidden, models["net"].lm_head.weight).mT, batch["labels"])


class ShiftsInLoss(OneLength):
    def loss(self, models, batch, cache):
        return F.cross_entropy(self.logits(models, batch)[:, :-1].transpose(1, 2), batch["input_ids"][:, 1:])


class ShiftsInCount(Family):
    def count(self, batch):
        return int((batch["labels"][:, 1:] != IGNORED).sum())


class TwoLengths(Family):
    def collate(self, examples):
        batch = super().collate(examples)
        return batch | {"labels": batch["labels"][:, 1:]}


class Generates(Family):
    def loss(self, models, batch, cache):
        models["net"].generate(batch["input_ids"], min_new_tokens=2, max_new_tokens=2)
        return super().loss(models, batch, cache)


class Layer(nn.Module):
    """Attention, and then what `kind` names."""

    def __init__(self, kind, heads):
        super().__init__()
        self.kind, self.heads = kind, heads
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.extra = {
            "gru": nn.GRU(WIDTH, WIDTH, batch_first=True),
            "conv": nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
            "multihead": nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, add_bias_kv=True),
            "batch_norm": nn.BatchNorm1d(WIDTH),
        }.get(kind)
        if kind == "cross":
            self.memory = nn.Parameter(torch.randn(heads, 29, WIDTH // heads))
        if kind == "short memory":  # as long as some slices, as all, or as none
            self.memory = nn.Parameter(torch.randn(heads, 5, WIDTH // heads))
        if kind == "gated":
            self.gate = nn.Parameter(torch.zeros(()))
        if kind == "conv":
            nn.init.zeros_(self.extra.weight)

    def forward(self, x, real):
        if self.kind == "checkpoint":
            x = x + checkpoint(self.attend, x, real, use_reentrant=False)
        else:
            x = x + self.attend(x, real)
        if self.kind == "gru":
            return x + self.extra(x)[0]
        if self.kind in ("conv", "batch_norm"):
            return x + self.extra(x.mT).mT
        if self.kind == "multihead":
            return x + self.extra(x, x, x)[0]
        if self.kind == "gated":
            return x + self.gate * x.mean(1, keepdim=True)
        if self.kind == "cumsum":
            return x + 0.01 * x.cumsum(1)
        return x

    def attend(self, x, real):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.kind == "padding":
            y = F.scaled_dot_product_attention(q, k, v, real[:, None, None].bool())
        elif self.kind in ("some padding", "some bias", "some causal") and real.all():
            y = F.scaled_dot_product_attention(q, k, v, is_causal=self.kind == "some causal")
        elif self.kind in ("some padding", "expanded"):
            y = F.scaled_dot_product_attention(q, k, v, real[:, None, None].bool().expand(-1, 1, x.shape[1], -1))
        elif self.kind in ("some bias", "some causal"):
            y = F.scaled_dot_product_attention(q, k, v, (real[:, None, None] - 1) * (1e4 + 0 * k[:, :1, None, :, 0]))
        elif self.kind == "prefix":
            y = F.scaled_dot_product_attention(q, F.pad(k, (0, 0, 1, 0)), F.pad(v, (0, 0, 1, 0)))
        elif self.kind == "flat":
            y = F.scaled_dot_product_attention(*(part.flatten(0, 1) for part in (q, k, v)), is_causal=True).view_as(q)
        elif self.kind == "triangle":
            y = F.scaled_dot_product_attention(q, k, v, real.new_ones(x.shape[1], x.shape[1]).tril().bool())
        elif self.kind in ("cross", "short memory"):
            memory = self.memory.expand(len(x), -1, -1, -1)
            y = F.scaled_dot_product_attention(q, memory, memory)
        elif self.kind == "wide keys":  # wider than the values, as in latent attention
            wider = [torch.cat([part, part[..., :2].square()], -1) for part in (q, k)]
            y = F.scaled_dot_product_attention(*wider, v, is_causal=True)
        elif self.kind == "own":
            y = st.whole_attention(lambda q, k, v: (q @ k.mT).sigmoid().tril() @ v / 8, q, k, v)
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self, kind, heads):
        super().__init__()
        self.kind = kind
        self.tokens, self.positions = nn.Embedding(Llama.vocabulary, WIDTH), nn.Embedding(24, WIDTH)
        self.layers = nn.ModuleList(Layer(kind, heads) for _ in range(2))
        self.head = nn.Linear(WIDTH, Llama.vocabulary)
        if kind == "zero table":
            self.table = nn.Parameter(torch.zeros(24, WIDTH))

    def forward(self, tokens, positions, real):
        if self.kind == "arange":
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.tokens(tokens) + self.positions(positions)
        if self.kind == "zero table":
            x = x + self.table[: x.shape[1]]
        for layer in self.layers:
            x = layer(x, real)
        if self.kind == "pooled":
            x = x.mean(1)
        if self.kind == "pooled whole":
            x = st.whole_sequence(x * real[..., None]).sum(1) / 10
        return self.head(x)


class Own(Family):
    """A model that is not from transformers."""

    kind, heads = "causal", HEADS
    inputs = ("input_ids", "position_ids", "attention_mask")
    sequence = (*inputs, "labels")

    def modules(self):
        return {"net": Net(self.kind, self.heads)}

    def logits(self, models, batch):
        return models["net"](*(batch[key] for key in self.inputs))


class TorchNet(nn.Module):
    """torch's own transformer layers. The decoder has its positions first, and a memory as long as some slices."""

    def __init__(self, kind, reentrant):
        super().__init__()
        self.kind, self.reentrant = kind, reentrant
        self.tokens, self.positions = nn.Embedding(Llama.vocabulary, WIDTH), nn.Embedding(24, WIDTH)
        if kind == "encoder":
            layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 24, 0.0, "gelu", batch_first=True)
            self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        else:
            self.body = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, HEADS, 24, 0.0, "gelu"), 2)
            self.memory = nn.Parameter(torch.randn(5, 1, WIDTH))
        self.head = nn.Linear(WIDTH, Llama.vocabulary)

    def forward(self, tokens, positions, real):
        x = self.tokens(tokens) + self.positions(positions)
        if self.kind == "encoder":
            return self.head(self.body(x, src_key_padding_mask=real == 0))
        if self.reentrant is None:
            return self.head(self.decode(x, real))
        return self.head(checkpoint(self.decode, x, real, use_reentrant=self.reentrant))

    def decode(self, x, real):
        masks = {"tgt_mask": nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)}
        if self.kind == "padded decoder":
            masks["tgt_key_padding_mask"] = real.float().log()
        return self.body(x.transpose(0, 1), self.memory.expand(-1, len(x), -1), **masks).transpose(0, 1)


class Torch(Own):
    def modules(self):
        return {"net": TorchNet(self.kind, self.reentrant)}


class Remembers(Family):
    """Cross-attention to padded states, which are as long as the sequence or as a slice, by the number of rows."""

    family, changes = "gpt2", GPT2 | {"add_cross_attention": True, "use_cache": False}
    inputs = ("input_ids", "encoder_hidden_states", "encoder_attention_mask")

    def collate(self, examples):
        batch = super().collate(examples)
        tokens = batch["input_ids"]
        if len(tokens) == 1:
            tokens = tokens[:, :5]
        states = (tokens[..., None] * torch.arange(WIDTH)).sin()
        used = (torch.arange(tokens.shape[1]) < 4).long().expand_as(tokens)
        return batch | {"encoder_hidden_states": states, "encoder_attention_mask": used}


class Denoising(Own):
    """It draws noise for each position, which the test of the model must not take for a difference."""

    def logits(self, models, batch):
        kept = torch.rand(batch["input_ids"].shape, device=batch["input_ids"].device) > 0.3
        return super().logits(models, batch | {"input_ids": batch["input_ids"] * kept})


class Classifier(Own):
    count = None

    def collate(self, examples):
        return super().collate(examples) | {"class": torch.stack([example["labels"][-1] for example in examples])}

    def loss(self, models, batch, cache):
        return F.cross_entropy(self.logits(models, batch), batch["class"])


class Contrastive(Classifier):
    kind = "pooled whole"

    def loss(self, models, batch, cache):
        return self.of_rows(self.logits(models, batch))

    def of_rows(self, rows):
        rows = F.normalize(rows)
        return (rows @ rows.T).logsumexp(1).mean()


class BatchLossTask(SequenceTask):
    def train_step(self, step):
        step.update("net", self.rows, batch_loss=lambda rows, ctx: self.job.of_rows(rows))

    def rows(self, batch, ctx):
        return self.job.logits(ctx.models, batch)

    def evaluate(self, ev):
        ev.mean("val", self.rows, batch_loss=lambda rows, ctx: self.job.of_rows(rows))


class TermsTask(SequenceTask):
    """The same loss as a term, with a count of its own."""

    def train_step(self, step):
        step.update("net", self.loss)

    def loss(self, batch, ctx):
        return {"tokens": super().loss(batch, ctx)}

    def count(self, batch):
        return {"tokens": self.job.count(batch)}


class RowsTask(SequenceTask):
    """Its count is that of the examples, and takes the context."""

    def count(self, batch, ctx):
        return len(batch["labels"])


class ShiftingCountTask(SequenceTask):
    def count(self, batch, ctx):
        return self.job.count(batch)


class CorruptingTask(SequenceTask):
    def train_step(self, step):
        step.infer(lambda batch, ctx: {"kept": torch.rand(batch["labels"].shape, device=ctx.device) > 0.3})
        step.update("net", self.corrupted)

    def corrupted(self, batch, ctx):
        return self.loss(batch | {"input_ids": batch["input_ids"] * ctx.cache["kept"]}, ctx)


class InferringTask(SequenceTask):
    """It keeps each slice's labels in the cache, counts its own calls, and collects whole sequences."""

    calls = 0

    def train_step(self, step):
        step.infer(lambda batch, ctx: {"labels": batch["labels"], "logits": self.job.logits(ctx.models, batch)})
        step.update("net", self.from_cache)
        step.log(calls=self.calls)

    def from_cache(self, batch, ctx):
        self.calls += 1
        return self.loss(batch | {"labels": ctx.cache["labels"]}, ctx)

    def evaluate(self, ev):
        super().evaluate(ev)
        lengths = ev.collect("val", lambda batch, ctx: batch["attention_mask"].sum(1))
        ev.log(tokens=lengths.sum())
        ev.models["net"].generate(torch.ones(1, 3, dtype=torch.long, device=ev.device), max_new_tokens=2)
