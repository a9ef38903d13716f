"""A plan that tensor parallelism can't follow, or that doesn't fit its model, is refused by name."""

import lora_jobs
import pytest
import tensor_jobs as planned
import torch.nn.functional as F
from parallel_jobs import Llama
from tensor_jobs import PLAN, Stack, train_planned
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel

import scaletrain as st
from scaletrain.backends.tensor.plan import STYLES, plan_model


def spectral():
    net = planned.stack()
    nn.utils.parametrizations.spectral_norm(net[1].up)
    return net


def llama():
    return Llama().build()["net"]


def packed():
    net = llama()
    net.tp_plan["model.layers.*.mlp.up_proj.weight"] = "packed_colwise"
    return net


def dora():
    return lora_jobs.with_lora(lora_jobs.llama(), use_dora=True)


@pytest.mark.parametrize(
    ("build", "plan", "size", "message"),
    [
        (planned.stack, {"*.upp": "colwise"}, 2, r"'\*\.upp' matches no layer of the model 'net'.*\*\.up"),
        (planned.stack, {"*.up": "columns"}, 2, "net/1.up the style 'columns', which is none of colwise, rowwise"),
        (planned.stack, {"*.up": ColwiseParallel()}, 2, "a ColwiseParallel. Write the style as text"),
        (planned.stack, {"model.*.up": "colwise"}, 2, r"Did you mean '\*\.up'"),
        (llama, {"layers.*.mlp.up_proj": "colwise"}, 2, r"full name. Did you mean '\*\.layers\.\*\.mlp\.up_proj'"),
        (planned.stack, ["*.up"], 2, "tensor_plan of the model 'net' should look like"),
        (planned.stack, PLAN | {"1.up": "rowwise"}, 2, "net/1.up both colwise and rowwise"),
        (planned.stack, {"*.norm": "colwise"}, 2, "net/1.norm, which is a LayerNorm"),
        (planned.stack, PLAN, 3, "3 doesn't divide the 8 output features of net/1.up"),
        (spectral, PLAN, 2, "net/1.up, which is a ParametrizedLinear with a forward or a weight of its own"),
        (llama, None, 8, r"8 doesn't divide the 4 head\(s\) of net/model.layers.0.self_attn.k_proj"),
        (packed, None, 2, "net/model.layers.0.mlp.up_proj.weight the style 'packed_colwise'"),
        (dora, None, 2, "q_proj, which is a layer with DoRA"),
    ],
)
def test_a_faulty_plan(build, plan, size, message):
    with pytest.raises(st.UsageError, match=message):
        plan_model("net", build(), plan, size)


def test_older_names_of_styles_in_any_letter_case():
    plan = plan_model("net", planned.stack(), {"1.up": "Colwise_Rep", "1.down": "rowwise_rep"}, 2)
    assert plan == {"1.up": STYLES["colwise_gather_output"], "1.down": STYLES["rowwise_split_input"]}


class Softmax(planned.Block):
    def between(self, hidden):
        return hidden.softmax(-1)


class Norm(planned.Block):
    def between(self, hidden):
        return F.rms_norm(hidden, hidden.shape[-1:])


class InTraining(planned.Block):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.1)

    def between(self, hidden):
        if self.training:
            return self.dropout(hidden.softmax(-1))
        return hidden


class Fused(planned.Block):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(7, 16)

    def between(self, hidden):
        return F.glu(hidden)


class FixedHeads(planned.Block):
    def between(self, hidden):
        return hidden.unflatten(-1, (2, -1)).softmax(-1).flatten(-2)


class FixedShape(planned.Block):
    def between(self, hidden):
        return hidden.view(len(hidden), 2, 4).softmax(-1).flatten(-2)


class ReadsWeight(planned.Block):
    def between(self, hidden):
        return hidden / self.up.weight.norm()


class StartsAtZero(Softmax):
    """Its true outputs show nothing yet."""

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.down.weight)


class Hooked(planned.Block):
    def __init__(self):
        super().__init__()
        self.up.register_forward_hook(lambda layer, inputs, output: None)


CHANGES = "doesn't fit net/1. Once it is split, the input of net/1.down changes"
MISFITS = {
    "softmax": (Stack(block=Softmax), {}, CHANGES),
    "norm": (Stack(block=Norm), {"precision": "bf16"}, CHANGES),
    "only-in-training": (Stack(block=InTraining), {}, CHANGES),
    "fused": (Stack(block=Fused), {}, CHANGES),
    "fixed-heads": (Stack(block=FixedHeads), {"compile": True}, CHANGES),
    "fixed-shape": (Stack(block=FixedShape), {}, "Once it is split, it fails after net/1.up (shape"),
    "reads-weight": (Stack(block=ReadsWeight), {}, CHANGES),
    "starts-at-zero": (Stack(block=StartsAtZero), {"activation_checkpointing": True}, CHANGES),
    "hooked": (Stack(block=Hooked), {}, "what the forward hook of net/1.up gets has the shape"),
    "no-partner": (Stack(plans={"net": {"*.up": "colwise"}}), {}, "net/1.up needs a rowwise layer as its partner"),
    "no-plan": (Stack(plans={}), {}, "no model has a plan"),
    "zero3": (Stack(), {"backend": "zero3"}, "doesn't run on the backend zero3. Set backend to fsdp"),
}


@pytest.mark.parametrize("name", MISFITS)
def test_a_run_is_refused_before_its_first_update(ranks, tmp_path, name):
    job, changes, message = MISFITS[name]
    for outcome in ranks(2).attempt(train_planned, job, tmp_path, **changes):
        assert message in str(outcome.error)
    assert not list(tmp_path.glob("checkpoints/step-*"))


@pytest.mark.full
def test_quantized_layers_are_refused(ranks, tmp_path):
    base = lora_jobs.save_base(tmp_path / "base")
    arguments = (tmp_path / "run", 1, lora_jobs.from_recipe, base, None, "nf4")
    for outcome in ranks(2).attempt(lora_jobs.tune, *arguments, backend="fsdp", parallel={"tensor": 2}):
        assert "q_proj, which is quantized" in str(outcome.error)
