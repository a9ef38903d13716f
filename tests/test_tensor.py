"""Tensor parallelism trains as one plain process does."""

from dataclasses import replace

import optimizers
import pytest
import tensor_jobs as planned
import test_whole_tensors
import torch
from parallel_jobs import Llama, LlamaTask, plain_validation, train_llama
from tensor_jobs import Family, PlannedTask, Stack, train_planned
from thinning import thinned

import scaletrain as st
from harness import config_for, distance, initial, newest, rows, stored, weights
from jobs import plain_loop


def assert_plain(job, folder, tolerance=1e-5):
    expected, history, _ = plain_loop(job)
    assert distance(initial(job), expected) > 0.01
    assert distance(weights(folder), expected) < tolerance
    logged = [row for row in rows(folder) if any(key.endswith("grad_norm") for key in row)]
    for ours, theirs in zip(logged, history, strict=True):
        for key in [key for key in theirs if key.endswith("grad_norm")][:1]:
            assert ours[key] == pytest.approx(theirs[key], rel=10 * tolerance)


LAYOUTS = [("fsdp", 1, 2), ("fsdp", 2, 2), ("fsdp", 1, 4), ("hsdp", 1, 2), ("hsdp", 2, 2), ("fsdp-offload", 1, 2)]


@pytest.mark.parametrize(("backend", "context", "tensor"), thinned(LAYOUTS, [("hsdp", 1, 2)]))
def test_a_llama_ends_at_the_plain_loops_weights(ranks, tmp_path, backend, context, tensor):
    job = Llama()
    ranks(4).run(train_llama, job, tmp_path, backend, context, tensor)
    assert_plain(job, tmp_path)
    assert rows(tmp_path)[-1]["val/loss"] == pytest.approx(plain_validation(job), rel=1e-5)


class Measuring(LlamaTask):
    def optimizer(self, name, groups):
        self.stepper = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
        return self.stepper

    def loss(self, batch, ctx):
        down = ctx.models["net"].model.layers[0].mlp.down_proj
        with down.register_forward_pre_hook(self.note_weight):
            return super().loss(batch, ctx)

    def note_weight(self, layer, inputs):
        self.gathered = layer.weight.untyped_storage().nbytes() // 4


def held_elements(folder):
    """Of the weights, of the optimizer's state, and of one split weight while it is gathered."""
    task = Measuring(Llama())
    config = config_for(task.job, folder, "fsdp", steps=1, parallel={"tensor": 2})
    st.train(config | {"optimizer": {}}, task)
    shards = [shard for group in task.stepper.param_groups for shard in group["params"]]
    state = [slots["momentum_buffer"] for slots in task.stepper.state.values()]
    return sum(map(torch.numel, shards)), sum(map(torch.numel, state)), task.gathered


def test_each_rank_holds_a_quarter_of_the_state(ranks, tmp_path):
    total = sum(parameter.numel() for parameter in Llama().build()["net"].parameters())
    for *held, gathered in ranks(4).run(held_elements, tmp_path):
        assert held == pytest.approx([total / 4, total / 4], rel=0.05)
        assert gathered == 32 * 44 // 2


FAMILIES = {
    "qwen3": Family(changes={"tie_word_embeddings": True}),  # q_norm and k_norm lie between split layers
    "qwen2": Family(family="qwen2"),  # biases
    "olmo2": Family(family="olmo2"),  # a norm over all heads, so that its plan gathers them
    "phi3": Family(family="phi3"),  # fused layers
    "gemma2": Family(family="gemma2", changes={"attn_implementation": "eager"}),
    "mistral": Family(family="mistral"),
}


@pytest.mark.parametrize("family", thinned(FAMILIES, ["qwen3"]))
def test_other_architectures_by_their_own_plans(ranks, tmp_path, family):
    ranks(4).run(train_llama, FAMILIES[family], tmp_path, tensor=2)
    assert_plain(FAMILIES[family], tmp_path)


class AttentionOnly(LlamaTask):
    def models(self):
        plan = {"*.[qkv]_proj": "colwise", "*.o_proj": "rowwise"}
        return {"net": replace(super().models()["net"], tensor_plan=plan)}


@pytest.mark.full
def test_experts_stay_whole_beside_split_attention(ranks, tmp_path):
    job = Family(family="mixtral", changes={"num_local_experts": 3, "num_experts_per_tok": 2})
    ranks(4).run(train_llama, job, tmp_path, tensor=2, task=AttentionOnly)
    assert_plain(job, tmp_path)


@pytest.mark.parametrize("tied", thinned([True, False], [True]))
def test_the_ranks_share_a_chunked_loss(ranks, tmp_path, tied):
    ranks(4).run(train_llama, Llama(tied=tied), tmp_path, tensor=2, task=planned.ChunkedTask)
    assert_plain(Llama(tied=tied), tmp_path)


JOBS = {
    "penalised": planned.Penalised(),
    "penalty-gan": planned.PenaltyGan(),
    "gan": planned.Gan(),
    "two-parts": planned.TwoParts(),
    "no-blocks": planned.NoBlocks(),
    "bare-layers": planned.BareLayers(),
    "own-recomputation": Stack(block=planned.RecomputingBlock),
    "activation-hook": planned.ClipsActivations(),
    "branching": planned.Branching(),
    "one-block-split": Stack(plans={"net": {"1.up": "colwise", "1.down": "rowwise", "2.up": "colwise_gather_output"}}),
    "unsharded": Stack(unsharded=("net",)),
    "constrained": Stack(bound=0.2),
    "whole-activations": Stack(plans={"net": {"*.up": "colwise_gather_output", "*.down": "rowwise_split_input"}}),
}


@pytest.mark.parametrize("name", thinned(JOBS, ["penalised", "penalty-gan", "no-blocks"]))
def test_a_plan_of_ones_own(ranks, tmp_path, name):
    ranks(4).run(train_planned, JOBS[name], tmp_path)
    assert_plain(JOBS[name], tmp_path)


SETTINGS = {
    "recomputed": {"activation_checkpointing": True, "activation_offload": True},
    "gathered-once": {"gather_once": True, "micro_batch_size": 1},
    "staying-gathered": {"backend": {"name": "fsdp", "reshard_after_forward": False}},
    "hybrid-offload": {"backend": "hsdp", "activation_checkpointing": True, "gather_once": True},
    "compiled": {"compile": True},
    "compiled-and-recomputed": {"compile": True, "activation_checkpointing": True},
}


@pytest.mark.parametrize("name", thinned(SETTINGS, ["recomputed", "gathered-once"]))
def test_settings_change_nothing(ranks, tmp_path, name):
    job = Stack() if "compiled" in name else planned.Penalised()
    ranks(4).run(train_planned, job, tmp_path, **SETTINGS[name])
    assert_plain(job, tmp_path)


@pytest.mark.full
def test_a_compiled_llama(ranks, tmp_path):
    ranks(2).run(train_llama, Llama(), tmp_path, tensor=2, compile=True, compile_options={"fullgraph": True})
    assert_plain(Llama(), tmp_path)


PRECISIONS = [("bf16", True), ("bf16", False), ("fp16", True)]


@pytest.mark.parametrize(("precision", "half_weights"), thinned(PRECISIONS, PRECISIONS[:1]))
def test_mixed_precision_is_near_fp32(ranks, tmp_path, precision, half_weights):
    job, backend = Stack(), {"name": "fsdp", "half_weights": half_weights}
    ranks(4).run(train_planned, job, tmp_path, backend, precision=precision, loss_scale={"initial": 256})
    expected = plain_loop(job)[0]
    assert distance(weights(tmp_path), expected) < 0.03 * distance(initial(job), expected)


OWNED = [("muon", "fsdp"), ("adafactor", "hsdp"), ("late", "fsdp-offload")]


@pytest.mark.parametrize(("name", "backend"), thinned(OWNED, OWNED[:1]))
def test_optimizers_that_step_whole_tensors(ranks, tmp_path, name, backend):
    job, chosen = Stack(), test_whole_tensors.CHOICES[name]
    for steps in (3, 6):
        ranks(4).run(train_planned, job, tmp_path, backend, optimizer=chosen.section(job), steps=steps)
    expected, _ = optimizers.plain_loop(job, chosen)
    assert distance(weights(tmp_path), expected) < 1e-5 < 0.01 < distance(initial(job), expected)


def test_batch_norm_counts_a_groups_examples_once(ranks, tmp_path):
    job = planned.Normalised()
    ranks(4).run(train_planned, job, tmp_path, sync_batchnorm=True, micro_batch_size=4, steps=3)
    assert distance(weights(tmp_path), plain_loop(job, 3)[0]) < 1e-5


class Hooked(Stack):
    def modules(self):
        models = super().modules()
        for layer in (models["net"][1].down, models["net"][2].up):
            layer.weight.register_hook(lambda gradient: gradient.flip(0, 1) / gradient.norm())
        return models


class Norms(st.Callback):
    def before_optimizer_step(self, trainer, names):
        norms = trainer.gradient_norms("net")
        for name, parameter in trainer.models["net"].named_parameters():
            assert norms[name] == pytest.approx(parameter.grad.norm().item(), rel=1e-5)
            assert parameter.grad.shape == parameter.shape
        trainer.log(total=torch.tensor(list(norms.values())).norm().item())


class WithNorms(PlannedTask):
    def callbacks(self):
        return [Norms()]


def test_hooks_and_callbacks_get_whole_gradients(ranks, tmp_path):
    ranks(4).run(train_planned, Hooked(), tmp_path, task=WithNorms)
    assert_plain(Hooked(), tmp_path)
    expected = [row["net/grad_norm"] for row in plain_loop(Hooked())[1]]
    assert [row["total"] for row in rows(tmp_path)] == pytest.approx(expected, rel=1e-4)


class CallsLayers(st.Callback):
    def on_end(self, trainer):
        if trainer.is_main or not trainer.task.job.unsharded:
            net = trainer.models["net"]
            with torch.no_grad():
                ones = net["head"].weight.new_ones(1, 5)
                trainer.log(output=net["head"](net["body"](ones)).sum().item())


class WithCalls(PlannedTask):
    def callbacks(self):
        return [CallsLayers()]


@pytest.mark.parametrize("unsharded", [(), ("net",)], ids=["sharded", "on-one-rank"])
def test_a_callback_may_call_split_layers(ranks, tmp_path, unsharded):
    job = planned.NoBlocks(unsharded=unsharded)
    ranks(2).run(train_planned, job, tmp_path, task=WithCalls)
    net = job.build()["net"]
    net.load_state_dict({name[4:]: value for name, value in plain_loop(job)[0].items()})
    expected = net["head"](net["body"](torch.ones(1, 5))).sum().item()
    assert rows(tmp_path)[-1]["output"] == pytest.approx(expected, abs=1e-5)


class WithTeachers(PlannedTask):
    """One is split as its source is, one in another way, and one not at all."""

    def models(self):
        teacher = st.Model(planned.stack, follows="net", momentum=0.5)
        other = replace(teacher, tensor_plan={"1.down": "rowwise_split_input"})
        return super().models() | {"same": teacher, "other": other, "whole": replace(teacher, tensor_plan={})}


def test_the_ema_and_teachers_follow(ranks, tmp_path):
    job = Stack()
    for steps in (3, 6):
        ranks(4).run(train_planned, job, tmp_path, task=WithTeachers, steps=steps, ema={"decay": 0.5})
    average = initial(job)
    for step in range(1, 7):
        average = {name: (value + plain_loop(job, step)[0][name]) / 2 for name, value in average.items()}
    tensors = stored(newest(tmp_path))[1]
    for pattern in ("same/{}", "other/{}", "whole/{}", "net/{}@:ema"):
        assert distance({name: tensors[pattern.format(name[4:])] for name in average}, average) < 1e-5, pattern


class NoisyBlock(planned.Block):
    """Keeps the masks of its last training forward."""

    def __init__(self):
        super().__init__()
        self.inner, self.outer = torch.nn.Dropout(0.5), torch.nn.Dropout(0.5)

    def between(self, hidden):
        mask = self.inner(torch.ones_like(hidden))
        MASKS["inner"].append(mask)
        return mask * torch.tanh(hidden)

    def forward(self, x):
        x = super().forward(x)
        mask = self.outer(torch.ones_like(x))
        MASKS["outer"].append(mask)
        return mask * x


MASKS = {"inner": [], "outer": []}


def last_masks(folder, **changes):
    train_planned(Stack(block=NoisyBlock), folder, micro_batch_size=7, **changes)
    return {place: torch.cat(masks[-4:]) for place, masks in MASKS.items()}


def assert_masks_differ_on_slices(pair, train_for_masks, folder, whole, sliced):
    """Nowhere else, and a recomputation draws the same again."""
    first, second = pair.run(train_for_masks, folder / "kept")
    assert torch.equal(first[whole], second[whole])
    assert 0.25 < (first[sliced] != second[sliced]).float().mean() < 0.75
    pair.run(train_for_masks, folder / "recomputed", activation_checkpointing=True)
    assert distance(weights(folder / "kept"), weights(folder / "recomputed")) == 0


def test_dropout_differs_between_slices_and_nowhere_else(ranks, tmp_path):
    assert_masks_differ_on_slices(ranks(2), last_masks, tmp_path, whole="outer", sliced="inner")


class Sampling(LlamaTask):
    """With whole weights only rank 0 generates, so that any collective would hang."""

    def evaluate(self, ev):
        whole = self.job.whole
        if whole and torch.distributed.get_rank():
            return
        prompt = torch.tensor([[3, 4, 5]], device=ev.device)
        settings = {"min_length": 12, "max_length": 12, "use_cache": True, "synced_gpus": False}
        ev.text("greedy", str(ev.models["net"].generate(prompt, **settings).tolist()))


@pytest.mark.parametrize("whole", thinned([True, False], [True]))
def test_generating(ranks, tmp_path, whole):
    job = Llama(whole=whole)
    ranks(4).run(train_llama, job, tmp_path, tensor=2, task=Sampling, steps=1, eval={"whole_weights": whole})
    net = job.build()["net"]
    net.load_state_dict({name[4:]: value for name, value in plain_loop(job, 1)[0].items()})
    (sample,) = (tmp_path / "samples").iterdir()
    expected = net.generate(torch.tensor([[3, 4, 5]]), min_length=12, max_length=12)
    assert sample.read_text().strip() == str(expected.tolist())
