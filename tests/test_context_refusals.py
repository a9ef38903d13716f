"""What context parallelism can't split is refused by name, on every rank, before a step is made."""

import re
from functools import partial

import context_jobs as jobs
import pytest
import torch
import torch.nn.functional as F
from context_jobs import Family, Own, train
from parallel_jobs import IGNORED
from thinning import thinned

import harness
import scaletrain as st
from scaletrain.data.dealing import MicroBatch, sliced
from scaletrain.data.order import Position
from scaletrain.distributed.mesh import Mesh
from scaletrain.train_module.context.samples import shortened

CONVOLUTIONS = {"num_key_value_heads": 2, "layer_types": ["full_attention", "conv"]}
REFUSED = {
    "recurrent": (Own(kind="gru"), r"net\.layers\.0\.extra \(GRU\): it is a recurrent layer"),
    "convolution that starts at zero": (Own(kind="conv"), r"net\.layers\.0\.extra \(Conv1d\): it is a convolution"),
    "cumulative sum": (Own(kind="cumsum"), r"net\.layers\.0 \(Layer\): its results on a slice"),
    "a key of its own": (Own(kind="multihead"), r"add_bias_kv.* net\.layers\.0\.extra"),
    "causal on some slices": (Own(kind="some causal"), "is causal on some slices only"),
    "a prefix": (Own(kind="prefix"), r"an attention got \[4, 4, 3, 3\] queries and \[5, 5, 4, 4\] keys"),
    "positions that start at zero": (Own(kind="zero table"), r"net \(Net\).* counts positions from 0.* steps since"),
    "own positions": (Own(kind="arange"), r"net \(Net\): it computes other positions"),
    "own square mask": (Own(kind="triangle"), "mask from its slice alone"),
    "BatchNorm": (Own(kind="batch_norm"), "uses BatchNorm"),
    "heads": (Own(heads=2), "4 ranks can't share an attention's 2 heads"),
    "pooling": (jobs.Classifier(kind="pooled"), r"net\.head \(Linear\): it gives one result for each example"),
    "eager": (Family(changes={"attn_implementation": "eager"}), r"self_attn \(LlamaAttention\).* by 'eager'"),
    "mamba": (Family(family="mamba", changes={"state_size": 4}), r"layers\.0\.mixer"),
    "short convolutions": (Family(family="lfm2", changes=CONVOLUTIONS), r"layers\.1\.conv"),
    "a loss_function that may shift": (jobs.OtherLossFunction(), 'add "shift_labels"'),
    "the loss shifts": (jobs.ShiftsInLoss(), "on whole sequences, but .* on their slices"),
    "the count shifts": (jobs.ShiftsInCount(), "must count position by position"),
    "ignored labels without a count": (Family(count=None), "since there is no count"),
    "generate": (jobs.Generates(), r"call `generate` in evaluate\(\)"),
    "no sequence": (Family(sequence=None), "the set 'train' names none"),
    "a string": (Family(sequence="input_ids"), "should be a list of keys"),
    "a missing key": (Family(sequence=["input_ids", "label"]), "names 'label', but .* 'labels'"),
    "a forgotten key": (Family(sequence=["input_ids"]), r"Should `sequence` name \['labels'"),
    "no sequence in a key": (jobs.Classifier(sequence=["input_ids", "class"]), "'class', which is no tensor of"),
    "two lengths": (jobs.TwoLengths(), "keys of different lengths"),
}
USUAL = ["convolution that starts at zero", "own positions", "pooling", "eager", "the loss shifts"]
USUAL += ["causal on some slices"]
CASES = [(name, "ddp") for name in REFUSED] + [(name, backend) for name in USUAL for backend in ("fsdp", "zero3")]


def refusal(*args, **kwargs):
    with pytest.raises(st.UsageError) as raised:
        train(*args, **kwargs)
    return str(raised.value)


@pytest.mark.parametrize(("name", "backend"), thinned(CASES, [(name, "ddp") for name in USUAL]))
def test_refused_by_name(ranks, tmp_path, name, backend):
    job, words = REFUSED[name]
    for message in ranks(4).run(refusal, job, tmp_path, backend):
        assert re.search(words, message), message
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.full
@pytest.mark.parametrize("name", ["own positions", "eager", "pooling", "the loss shifts"])
def test_rounding_in_bf16_hides_nothing(ranks, tmp_path, name):
    job, words = REFUSED[name]
    for message in ranks(4).run(refusal, job, tmp_path, precision="bf16"):
        assert re.search(words, message), message


@pytest.mark.full
def test_a_gate_that_starts_at_zero_is_found_later(ranks, tmp_path):
    settings = {"context": 2, "steps": 101, "micro_batch_size": 7, "optimizer": {"type": "SGD", "lr": 0.01}}
    for message in ranks(2).run(refusal, Own(kind="gated"), tmp_path, **settings):
        assert "can't split net.layers.0 (Layer)" in message


class MeanOfExamples(Family):
    """A mean over each example's labels is one over positions only until the example `late` brings a gap."""

    sequence = ("input_ids", "labels", "mask")
    late, key, gap = 0, "labels", IGNORED

    def _examples(self, number, seed):
        texts = torch.randint(1, self.vocabulary, (number, 17), generator=torch.Generator().manual_seed(seed))
        examples = [{"input_ids": text[:-1], "labels": text[1:].clone(), "mask": torch.ones(16)} for text in texts]
        for example in examples[self.late :][:1]:
            example[self.key][:12] = self.gap
        return examples

    def collate(self, examples):
        return torch.utils.data.default_collate(examples)

    def count(self, batch):
        return len(batch["labels"])

    def loss(self, models, batch, cache):
        counted = batch["mask"] * (batch["labels"] != IGNORED)
        losses = F.cross_entropy(self.logits(models, batch).mT, batch["labels"], reduction="none") * counted
        return (losses.sum(1) / counted.sum(1).clamp(min=1)).mean()


class KeepsItsLoss(MeanOfExamples):
    def loss(self, models, batch, cache):
        cache["loss"] = super().loss(models, batch, cache)
        return super().loss(models, batch, cache) + 0 * cache["loss"]


class ReadsAnothersCache(MeanOfExamples):
    """The first update is right on slices. The second, which is not, can't run without it."""

    def updates(self, step):
        return [(["net"], self.keep_mask), (["net"], self.loss_with_kept_mask)]

    def keep_mask(self, models, batch, cache):
        cache["mask"] = batch["mask"]
        return self.logits(models, batch).square().mean()

    def loss_with_kept_mask(self, models, batch, cache):
        return self.loss(models, batch | {"mask": cache["mask"]}, cache)


GAPS = {
    "in a later micro-batch of another group": (MeanOfExamples(late=6), 0),
    "between two tests": (MeanOfExamples(late=22), 4),
    "in a mask": (MeanOfExamples(late=8, key="mask", gap=0), 2),
    "with a cache of its own": (KeepsItsLoss(late=22), 4),
    "with another function's cache": (ReadsAnothersCache(late=22), 4),
}


@pytest.mark.parametrize("name", GAPS)
def test_the_first_gap_in_the_labels_brings_another_test(ranks, tmp_path, name):
    job, steps_made = GAPS[name]
    for message in ranks(4).run(refusal, job, tmp_path, context=2):
        assert "on whole sequences, but" in message
        assert ("the steps since then may be wrong" in message) == (steps_made > 0)
    if steps_made:
        assert harness.rows(tmp_path)[-1]["step"] == steps_made


class TwoModels(Family):
    """One function serves both, and only the second can't be split."""

    sequence = Own.sequence

    def modules(self):
        return {"a": jobs.Net("causal", jobs.HEADS), "b": jobs.Net("cumsum", jobs.HEADS)}

    def updates(self, step):
        return [([name], lambda models, batch, cache, name=name: self.loss_of(name, models, batch)) for name in "ab"]

    def loss_of(self, name, models, batch, cache=None):
        return Own().loss({"net": models[name]}, batch, cache)


class OneOptimizer(TwoModels):
    def updates(self, step):
        return [(["a", "b"], partial(self.loss_of, name)) for name in "ab"]


@pytest.mark.parametrize("job", [TwoModels(), OneOptimizer()], ids=["by optimizer", "by a bound name"])
def test_a_function_is_tested_for_each_model_that_it_serves(ranks, tmp_path, job):
    for message in ranks(4).run(refusal, job, tmp_path):
        assert "can't split b.layers.0" in message and "steps since" not in message


class BindsItsStep(jobs.SequenceTask):
    def train_step(self, step):
        step.update("net", partial(self.noting, f"step {step.index}"))

    def noting(self, note, batch, ctx):
        if not torch.is_grad_enabled():
            TESTED.add(note)
        return self.loss(batch, ctx)


TESTED = set()


def steps_with_a_test(folder):
    TESTED.clear()
    train(jobs.OneLength(), folder, context=2, task=BindsItsStep, steps=24, micro_batch_size=7)
    return TESTED


def test_a_string_that_is_new_in_every_step_stops_bringing_tests(ranks, tmp_path):
    for tested in ranks(2).run(steps_with_a_test, tmp_path):
        assert tested == {f"step {index}" for index in [*range(16), 16, 18]}  # then a 1st and a 3rd use


@pytest.mark.parametrize("context", [2, 3, 4])
def test_the_sample_has_real_positions_and_a_label_where_its_second_slice_starts(context):
    generator = torch.Generator().manual_seed(context)
    mesh = Mesh(1, context, context_size=context)
    for _ in range(30):
        positions = torch.arange(40).repeat(2, 1)
        labels = positions.masked_fill(torch.rand(2, 40, generator=generator) < 0.8, IGNORED)
        content = {"positions": positions, "labels": labels, "mask": (labels != IGNORED).long()}
        micro = MicroBatch(0, [0, 1], Position(0, 0, 0), filler=False, content=content)
        sample = shortened(sliced(micro, list(content), mesh, "train"))
        for key, values in content.items():
            assert sample.content[key].equal(values[:, sample.content["positions"][0]])
        assert sliced(sample, list(content), mesh, "train").content["mask"][:, 0].any()


@pytest.mark.parametrize(("rows", "other", "kept"), [(20, torch.arange(20), 8), (40, 0, 40), (20, ["text"] * 20, 20)])
def test_the_sample_leaves_out_rows_only_where_each_is_an_example(rows, other, kept):
    content = {"tokens": torch.arange(rows).repeat(30, 1).T, "other": other}
    micro = MicroBatch(0, list(range(20)), Position(0, 0, 0), filler=False, content=content)
    sample = shortened(sliced(micro, ["tokens"], Mesh(0, 2, context_size=2), "train"))
    assert sample.content["tokens"][:, 0].tolist() == list(range(kept))
    assert sample.indices == list(range(min(kept, 20)))


@pytest.mark.full
def test_a_count_of_the_cache_that_shifts(ranks, tmp_path):
    for message in ranks(4).run(refusal, jobs.ModelShifts(), tmp_path, task=jobs.ShiftingCountTask):
        assert "must count position by position" in message


def test_fullgraph(ranks, tmp_path):
    settings = {"compile": True, "compile_options": {"fullgraph": True}}
    assert all("Remove compile_options.fullgraph" in one for one in ranks(4).run(refusal, Own(), tmp_path, **settings))
