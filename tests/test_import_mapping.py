"""Which stored state belongs to which parameter: found where it is certain, refused where not, and spelled out."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import scaletrain as st
from harness import distance, newest, rows, stored

INPUTS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """Layers of one shape, and norms whose weights have the biases' shape."""

    def __init__(self):
        super().__init__()
        self.first, self.ln, self.second = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.ln(self.first(x)).tanh())


class Task(st.Task):
    def __init__(self, names=("net",), build=Net, dataset=INPUTS):
        self.names, self.build, self.dataset, self.seen = names, build, dataset, []

    def models(self):
        return {name: self.build() for name in self.names}

    def data(self):
        return {"train": st.Data(self.dataset)}

    def train_step(self, step):
        for name in self.names:
            step.update(name, lambda batch, ctx, name=name: self.loss_of(ctx.models[name], batch))

    def loss_of(self, model, batch):
        self.seen.append(batch)
        return model(batch).square().mean()


def save(folder, module, optimizers, **beside):
    """Makes two steps. Returns each parameter's second moment, by its name in `module`."""
    for _ in range(2):
        for parameter in module.parameters():
            parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
        for optimizer in optimizers:
            optimizer.step()
    states = [optimizer.state_dict() for optimizer in optimizers]
    torch.save({"state_dict": module.state_dict(), "optimizers": states, **beside}, folder / "last.pt")
    state = {parameter: state for optimizer in optimizers for parameter, state in optimizer.state.items()}
    return {name: state[p].get("exp_avg_sq") for name, p in module.named_parameters() if p in state}


def grouped(net, *groups, rates=(1e-3, 1e-3)):
    """An AdamW whose groups have these parameters, in this order."""
    parameters = [[net.get_parameter(name) for name in group.split()] for group in groups]
    return torch.optim.AdamW([{"params": group, "lr": rate} for group, rate in zip(parameters, rates, strict=False)])


def move_in(folder, task=None, **changes):
    """The second moments as they were imported, by "<model>.<name>"."""
    config = {"output_dir": folder / "run", "resume_from": folder / "last.pt", "steps": 3, "batch_size": 5}
    st.train(config | {"log": {"every_steps": 1}, "loader": {"workers": 0}} | changes, task or Task())
    _, tensors = stored(min((folder / "run/checkpoints").iterdir()))
    return {key.replace("/", ".").partition("@")[0]: t for key, t in tensors.items() if key.endswith("@exp_avg_sq")}


def of_net(moments):
    return {f"net.{name}": moment for name, moment in moments.items()}


FIRST, NORM, SECOND = "first.weight first.bias", "ln.weight ln.bias", "second.weight second.bias"
USUAL_SPLITS = [
    ("first.weight second.weight", "first.bias ln.weight ln.bias second.bias"),
    ("first.bias ln.weight ln.bias second.bias", "first.weight second.weight"),
    ("first.weight ln.weight second.weight", "first.bias ln.bias second.bias"),
    (f"{FIRST} {NORM} {SECOND}", ""),
    (SECOND, f"{FIRST} {NORM}"),  # no usual split, but the only one with these shapes
]


@pytest.mark.parametrize("groups", USUAL_SPLITS)
def test_the_usual_groups_need_no_key(tmp_path, groups):
    moments = save(tmp_path, net := Net(), [grouped(net, *groups)])
    assert distance(move_in(tmp_path), of_net(moments)) == 0


UNUSUAL_ORDERS = [
    ((f"{NORM} {SECOND}", FIRST), ["*", "first.*"]),
    ((f"{FIRST} ln.bias", f"ln.weight {SECOND}"), ["net/first.*", "ln.bias", "*"]),
    ((f"{NORM} {SECOND} {FIRST}",), ["ln.*", "second.*", "first.*"]),
    (("first.bias second.weight", f"first.weight {NORM} second.bias"), [["second.weight", "first.bias"], "*"]),
]


@pytest.mark.parametrize(("groups", "order"), UNUSUAL_ORDERS)
def test_an_order_in_doubt_is_refused_until_it_is_spelled_out(tmp_path, groups, order):
    moments = save(tmp_path, net := Net(), [grouped(net, *groups)])
    with pytest.raises(st.UsageError, match=r'last.pt.*(ambiguous|no usual order).*"resume_mapping": {"optimizers"'):
        move_in(tmp_path)
    assert distance(move_in(tmp_path, resume_mapping={"optimizers": {0: order}}), of_net(moments)) == 0


@pytest.mark.parametrize(
    ("orders", "complaint"),
    [
        ({"0": ["ln.*", "*"]}, r"state 0 is \(4, 4\), and resume_mapping has net/ln.weight"),
        ({"0": ["first.*"]}, "lists 2 parameters, and it has 6"),
        ({"0": ["frist.*", "*"]}, "'frist.*', which matches no parameter"),
        ({"net": ["*"]}, 'its keys are "0"'),
    ],
)
def test_a_wrong_spelling_is_refused(tmp_path, orders, complaint):
    save(tmp_path, net := Net(), [torch.optim.AdamW(net.parameters())])
    with pytest.raises(st.UsageError, match=complaint):
        move_in(tmp_path, resume_mapping={"optimizers": orders})


def test_groups_whose_rates_the_config_repeats_need_no_key(tmp_path):
    moments = save(
        tmp_path, net := Net(), [grouped(net, f"{FIRST} ln.bias", f"ln.weight {SECOND}", rates=(0.03, 1e-3))]
    )
    imported = move_in(tmp_path, optimizer={"groups": [{"match": ["first.*", "ln.bias"], "lr_scale": 30}]})
    assert distance(imported, of_net(moments)) == 0


@pytest.mark.parametrize("head_group", [{"lr": 0.1}, {"weight_decay": 0.3}])
def test_a_head_with_settings_of_its_own_is_not_taken_for_the_embedding(tmp_path, head_group):
    def build():
        return nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))

    net = build()
    groups = [{"params": net[2].parameters(), **head_group}, {"params": net[:2].parameters()}]
    save(tmp_path, net, [torch.optim.AdamW(groups)])
    with pytest.raises(st.UsageError, match="ambiguous"):
        move_in(tmp_path, Task(build=build, dataset=torch.arange(12) % 4))


def test_the_order_of_a_files_entries_is_not_taken_for_the_optimizers(tmp_path):
    both = nn.ModuleDict({"b": Net(), "a": Net()})
    optimizer = torch.optim.AdamW(both.parameters())
    moments = save(tmp_path, both, [optimizer])
    content = {"a": both["a"].state_dict(), "b": both["b"].state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(content, tmp_path / "last.pt")
    with pytest.raises(st.UsageError, match=r"could be that of a/first.weight or b/first.weight"):
        move_in(tmp_path, Task("ab"))
    assert distance(move_in(tmp_path, Task("ab"), resume_mapping={"optimizers": {0: ["b/*", "a/*"]}}), moments) == 0


def test_the_stored_modules_own_order_counts(tmp_path):
    other = nn.ModuleDict({"second": nn.Linear(4, 4), "ln": nn.LayerNorm(4), "first": nn.Linear(4, 4)})
    moments = save(tmp_path, other, [torch.optim.AdamW(other.parameters())])
    assert distance(move_in(tmp_path), of_net(moments)) == 0


def test_a_layer_that_was_frozen_there_is_told_by_its_missing_state(tmp_path, capsys):
    net = Net()
    net.first.requires_grad_(False)
    moments = save(tmp_path, net, [torch.optim.AdamW(net.parameters())])
    assert distance(move_in(tmp_path), of_net(moments)) == 0
    assert "no optimizer state for net/first.bias, net/first.weight" in printed(capsys)


def printed(capsys):
    return "".join(capsys.readouterr())


def test_one_optimizer_there_feeds_two_here(tmp_path):
    both = nn.ModuleDict({"b": Net(), "a": Net()})
    moments = save(tmp_path, both, [torch.optim.AdamW(both.parameters())])
    assert distance(move_in(tmp_path, Task("ab")), moments) == 0


def test_twins_are_refused_until_they_are_told_apart(tmp_path):
    twins = nn.ModuleDict({"left": Net(), "right": Net()})
    moments = save(tmp_path, twins, [torch.optim.AdamW(twins[side].parameters()) for side in ("right", "left")])
    with pytest.raises(st.UsageError, match="ambiguous which weights are those of 'a'") as error:
        move_in(tmp_path, Task("ab"))
    shown = json.loads(re.search(r'"resume_mapping": (.*)\.$', str(error.value))[1])
    assert shown == {"models": {"a": "state_dict.left"}}
    with pytest.raises(st.UsageError, match=r"could be that of a/first.weight or b/first.weight"):
        move_in(tmp_path, Task("ab"), resume_mapping=shown)
    imported = move_in(tmp_path, Task("ab"), resume_mapping=shown | {"optimizers": {"0": "b/*", "1": "a/*"}})
    assert distance(imported, {k.replace("left", "a").replace("right", "b"): v for k, v in moments.items()}) == 0


def test_an_average_beside_the_model_is_left_behind(tmp_path, capsys):
    wrapper = nn.ModuleDict({"ema": Net().requires_grad_(False), "model": Net()})
    moments = save(tmp_path, wrapper, [torch.optim.AdamW(wrapper.parameters())])
    assert distance(move_in(tmp_path), {name.replace("model", "net"): moment for name, moment in moments.items()}) == 0
    _, tensors = stored(min((tmp_path / "run/checkpoints").iterdir()))
    assert torch.equal(tensors["net/first.weight"], wrapper["model"].first.weight)
    assert "state_dict.ema.first.weight" in printed(capsys)


def test_a_stored_teacher_comes_over(tmp_path):
    class Following(Task):
        def models(self):
            return {"net": Net(), "slow": st.Model(Net, follows="net", momentum=0.5)}

    wrapper = nn.ModuleDict({"teacher": Net().requires_grad_(False), "student": Net()})
    save(tmp_path, wrapper, [torch.optim.AdamW(wrapper["student"].parameters())])
    move_in(tmp_path, Following())
    _, tensors = stored(min((tmp_path / "run/checkpoints").iterdir()))
    assert torch.equal(tensors["slow/first.weight"], wrapper["teacher"].first.weight)
    assert torch.equal(tensors["net/first.weight"], wrapper["student"].first.weight)


def test_the_wrapper_may_be_ours(tmp_path):
    moments = save(tmp_path, net := Net(), [torch.optim.AdamW(net.parameters())])
    imported = move_in(tmp_path, Task(build=lambda: nn.Sequential(Net())))
    assert distance(imported, {f"net.0.{name}": moment for name, moment in moments.items()}) == 0


def test_a_trained_module_that_the_task_lacks_is_dropped_only_on_request(tmp_path, capsys):
    wrapper = nn.ModuleDict({"net": Net(), "probe": nn.Linear(4, 2)})
    moments = save(tmp_path, wrapper, [torch.optim.AdamW(wrapper.parameters())])
    with pytest.raises(st.UsageError, match=r"also trained state_dict.probe.weight"):
        move_in(tmp_path)
    imported = move_in(tmp_path, resume_mapping={"models": {"net": "state_dict.net"}})
    assert distance(imported, {name: moment for name, moment in moments.items() if "probe" not in name}) == 0
    assert "state_dict.probe.weight is left behind" in printed(capsys)


def test_other_hyperparameters_are_named_and_the_configs_apply(tmp_path, capsys):
    net = Net()
    save(tmp_path, net, [torch.optim.Adam(net.parameters(), 0.02, (0.8, 0.9), 1e-6, 0.3, amsgrad=True)])
    move_in(tmp_path)
    said = printed(capsys)
    for change in ("step was 0.02 there and is 0.001", "betas was (0.8, 0.9)", "eps was 1e-06", "weight_decay was 0.3"):
        assert change in said
    assert "as in Adam, and is decoupled here" in said and "also kept max_exp_avg_sq" in said
    assert rows(tmp_path / "run")[0]["net/lr"] == 0.001


def test_another_kind_of_optimizer_and_a_missing_step_are_refused_with_their_keys(tmp_path):
    save(tmp_path, net := Net(), [torch.optim.SGD(net.parameters(), 0.1, 0.9)])
    with pytest.raises(st.UsageError, match=r'doesn\'t record its step.*{"step": N}'):
        move_in(tmp_path)
    with pytest.raises(st.UsageError, match=r'kept momentum_buffer.*AdamW.*"optimizer_state": false'):
        move_in(tmp_path, resume_mapping={"step": 2})
    assert move_in(tmp_path, resume_mapping={"step": 2, "optimizer_state": False}) == {}
    assert [row["step"] for row in rows(tmp_path / "run")] == [3]


@pytest.mark.parametrize(
    "beside",
    [
        {"step": 1},  # the loop's index
        {"history": [{"step": 1, "loss": 0.5}]},
        {"best": {"step": 0}},
        {"step": 8, "global_step": 2},
        {"train_config": {"steps": 100}},
    ],
)
def test_a_scripts_other_counters_are_not_taken_for_the_step(tmp_path, beside):
    save(tmp_path, net := Net(), [torch.optim.AdamW(net.parameters())], **beside)
    move_in(tmp_path)
    assert [row["step"] for row in rows(tmp_path / "run")] == [3]


def test_a_count_within_the_epoch_is_refused(tmp_path):
    save(tmp_path, net := Net(), [torch.optim.AdamW(net.parameters())], epoch=1, step=0)
    with pytest.raises(st.UsageError, match=r"'step' is 0, and its optimizer has made 2 updates.*\"step\": N"):
        move_in(tmp_path)


def test_a_step_that_none_of_several_optimizers_has_reached_is_warned_of(tmp_path, capsys):
    net = Net()
    optimizers = [torch.optim.AdamW(part) for part in ([net.first.weight, net.second.weight], vectors_of(net))]
    save(tmp_path, net, optimizers, step=8)
    move_in(tmp_path, steps=9)
    assert "of step 8, and its optimizer state is of 2 updates" in printed(capsys)


def vectors_of(net):
    return [parameter for parameter in net.parameters() if parameter.ndim == 1]


@pytest.mark.parametrize("name", ["ckpt_2", "state.pkl"])
def test_a_torch_file_may_have_any_name_and_hold_a_tuple(tmp_path, name):
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters())
    moments = save(tmp_path, net, [optimizer])
    torch.save((net.state_dict(), optimizer.state_dict(), 2), tmp_path / name)
    assert distance(move_in(tmp_path, resume_from=tmp_path / name), of_net(moments)) == 0


def test_usual_hyperparameters_need_no_code(tmp_path):
    usual = [nn.LayerNorm, nn.BatchNorm2d, nn.Identity, nn.functional.relu, nn.functional.gelu, nn.Dropout()]
    usual += [SimpleNamespace(width=4), frozenset("a")]
    moments = save(tmp_path, net := Net(), [torch.optim.AdamW(net.parameters())], hyper_parameters=usual)
    assert distance(move_in(tmp_path), of_net(moments)) == 0


def test_a_later_pickle_protocol_and_a_folder_of_torch_files_are_named_as_the_cause(tmp_path):
    torch.save({"model": Net().state_dict()}, tmp_path / "last.pt", pickle_protocol=4)
    with pytest.raises(st.UsageError, match=r"last.pt was written with pickle protocol 4"):
        move_in(tmp_path)
    with pytest.raises(st.UsageError, match=r"a folder with last.pt. Name the checkpoint's own file"):
        move_in(tmp_path, resume_from=tmp_path)


def test_a_rollback_right_after_the_import_returns_to_the_imported_state(tmp_path):
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0)
    save(tmp_path, net, [optimizer])
    batches = torch.randn(5, 5, 4)
    batches[3] = torch.nan
    for batch in batches[[2, 4]]:
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()

    class InOrder(Task):
        def data(self):
            return {"train": st.Data(batches.flatten(0, 1), shuffle=False)}

    move_in(tmp_path, InOrder(), steps=5, optimizer={"weight_decay": 0}, spikes={"rollback": True, "skip": False})
    assert rows(tmp_path / "run")[-1]["spikes/rollbacks"] == 1
    st.load_weights(moved := Net(), tmp_path / "run")
    assert distance(moved.state_dict(), net.state_dict()) < 1e-6


class Counting(Net):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_extra_state_comes_over(tmp_path):
    net, ours = Counting(), Counting()
    net.notes = {"calls": 7, "mean": torch.ones(2)}
    save(tmp_path, net, [torch.optim.AdamW(net.parameters())])
    move_in(tmp_path, Task(build=lambda: ours))
    assert ours.notes["calls"] == 7 and ours.notes["mean"].tolist() == [1, 1]


class Stream:
    def __iter__(self):
        return iter(INPUTS)


@pytest.mark.parametrize("dataset", [INPUTS, Stream(), st.Mixture({"a": INPUTS[:4], "b": INPUTS[4:]})])
def test_the_data_goes_on_where_a_run_of_our_own_would(tmp_path, dataset):
    save(tmp_path, net := Net(), [torch.optim.AdamW(net.parameters())], global_step=4)
    move_in(tmp_path, moved := Task(dataset=dataset), steps=None, epochs=3)
    config = {"output_dir": tmp_path / "whole", "epochs": 3, "batch_size": 5, "loader": {"workers": 0}}
    st.train(config, whole := Task(dataset=dataset))
    assert newest(tmp_path / "run").name == newest(tmp_path / "whole").name == "step-00000009"
    assert torch.equal(torch.cat(moved.seen), torch.cat(whole.seen)[12 + 5 :])


def test_weights_alone_are_no_checkpoint(tmp_path):
    torch.save(Net().state_dict(), tmp_path / "last.pt")
    with pytest.raises(st.UsageError, match=r"no optimizer state.*`weights`"):
        move_in(tmp_path)
    (tmp_path / "last.pt").rename(tmp_path / "model.pt")
    with pytest.raises(st.UsageError, match="weights alone"):
        move_in(tmp_path, resume_from=tmp_path)
