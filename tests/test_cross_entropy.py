"""st.chunked_cross_entropy gives the loss and the gradients of full logits, alone and under every backend."""

import random

import pytest
import torch
import torch.nn.functional as F
from thinning import thinned
from torch import nn

import scaletrain as st
from harness import distance, weights
from ranks import BACKENDS, ENGINES


def with_logits(hidden, weight, labels, bias=None, softcap=None, scale=1.0, reduction="mean", ignore_index=-100):
    logits = F.linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * scale
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction=reduction, ignore_index=ignore_index)
    return loss.view(labels.shape) if reduction == "none" else loss


def tensors(shape=(3, 5), width=6, classes=11, dtype=torch.float64):
    hidden, weight, bias = (torch.randn(size, dtype=dtype) for size in ((*shape, width), (classes, width), (classes,)))
    labels = torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.4, -100)
    labels.view(-1)[0] = 0
    return hidden.requires_grad_(), weight.requires_grad_(), bias.requires_grad_(), labels


@pytest.mark.parametrize("seed", range(40))
def test_the_loss_and_its_gradients_are_those_of_full_logits(seed):
    draw = random.Random(seed).choice
    torch.manual_seed(seed)
    hidden, weight, bias, labels = tensors(draw([(1,), (17,), (3, 5), (2, 3, 4)]), classes=draw([2, 11, 70_000]))
    ignored = draw([-100, -1])
    labels = labels.masked_fill(labels < 0, ignored)
    settings = {"bias": draw([None, bias]), "softcap": draw([None, 2.0]), "scale": draw([1.0, 0.3])}
    settings |= {"reduction": draw(["mean", "sum", "none"]), "ignore_index": ignored}
    draw([hidden, weight, bias, labels]).requires_grad_(False)
    leaves = [tensor for tensor in (hidden, weight, settings["bias"]) if tensor is not None and tensor.requires_grad]

    ours = st.chunked_cross_entropy(hidden, weight, labels, chunk_size=draw([None, 1, 4]), **settings)
    right = with_logits(hidden, weight, labels, **settings)
    torch.testing.assert_close(ours, right, rtol=1e-12, atol=1e-12)
    for _ in range(2):  # a second backward must not find the first one's factor
        upstream = torch.randn_like(right)
        found, expected = (torch.autograd.grad(loss, leaves, upstream, retain_graph=True) for loss in (ours, right))
        torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(("dtype", "loss_scale"), [(torch.bfloat16, 1.0), (torch.float16, 2.0**14)])
def test_16_bits_are_as_close_to_the_truth_as_with_full_logits(dtype, loss_scale):
    torch.manual_seed(0)
    hidden, weight, bias, labels = tensors((600,), width=16, classes=500, dtype=torch.float32)
    leaves = (hidden, weight, bias)
    truth = torch.autograd.grad(with_logits(hidden, weight, labels, bias) * loss_scale, leaves)
    with torch.autocast("cpu", dtype):
        ours = st.chunked_cross_entropy(hidden, weight, labels, bias=bias, chunk_size=2)
        full = with_logits(hidden, weight, labels, bias)
    assert ours.dtype == torch.float32
    assert ours.item() == pytest.approx(full.item(), rel=1e-5)
    found, usual = (torch.autograd.grad(loss * loss_scale, leaves) for loss in (ours, full))
    for exact, chunked, whole in zip(truth, found, usual, strict=True):
        assert (chunked - exact).norm() < 1.1 * (whole - exact).norm()


def test_rows_without_a_label_never_reach_the_head():
    hidden, weight, _, labels = tensors()
    expected = with_logits(hidden, weight, labels)
    poisoned = hidden.detach().masked_fill((labels < 0)[..., None], torch.nan).requires_grad_()
    loss = st.chunked_cross_entropy(poisoned, weight, labels)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, (poisoned, weight)), torch.autograd.grad(expected, (hidden, weight))
    )


def test_no_labels_give_a_loss_and_gradients_of_zero():
    hidden, weight, bias, labels = tensors()
    loss = st.chunked_cross_entropy(hidden, weight, torch.full_like(labels, -100), bias=bias)
    assert loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, (hidden, weight, bias)))


def test_no_tensor_is_as_large_as_the_logits():
    from scaletrain.torch_internals import TorchDispatchMode, tree_leaves

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.size = max([self.size, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
            return result

    hidden, weight, _, labels = tensors((400,), width=4, classes=300)
    for reduction in ("mean", "none"):
        with Largest() as largest:
            st.chunked_cross_entropy(hidden, weight, labels, chunk_size=8, reduction=reduction).sum().backward()
        assert largest.size <= 8 * 300


def test_a_second_derivative_is_refused():
    hidden, weight, _, labels = tensors()
    loss = st.chunked_cross_entropy(hidden, weight, labels)
    with pytest.raises(st.UsageError, match="differentiated twice"):
        (gradient,) = torch.autograd.grad(loss, hidden, create_graph=True)
        (loss + gradient.square().sum()).backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(6, 11)}, r"\(classes, width\)"),
        ({"labels": torch.zeros(3, 4).long()}, "one label for each row"),
        ({"labels": torch.zeros(3, 5)}, "class numbers"),
        ({"labels": torch.full((3, 5), 11)}, "the label 11 is not one of the head's 11 classes"),
        ({"labels": torch.full((3, 5), -1)}, "the label -1 .* ignore_index"),
        ({"bias": torch.zeros(1)}, "each of the 11 classes"),
        ({"softcap": 0}, "positive"),
        ({"reduction": "avg"}, "Choose one of"),
        ({"chunk_size": 0}, "1 or more"),
    ],
)
def test_bad_arguments_are_named(change, message):
    hidden, weight, _, labels = tensors()
    with pytest.raises(st.UsageError, match=message):
        st.chunked_cross_entropy(**{"hidden": hidden, "weight": weight, "labels": labels} | change)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(7, 7)

    def forward(self, x):
        return x + self.layer(x).tanh()


class Network(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(13, 7)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(7, 13)
        if kind == "tied":
            self.head.weight = self.embedding.weight
        self.head.requires_grad_(kind != "frozen")

    def forward(self, tokens):
        return self.blocks(self.embedding(tokens))


def examples():
    generator = torch.manual_seed(1)
    tokens, labels = torch.randint(13, (2, 21, 5), generator=generator)
    labels[torch.rand(21, 5, generator=generator) < 0.4] = -100
    labels[2:4] = -100  # a whole micro-batch
    return tokens, labels


class Chunked(st.Task):
    def __init__(self, kind):
        self.kind = kind
        self.gathered_blocks = False

    def models(self):
        return {"net": st.Model(lambda: Network(self.kind), blocks=[Block], branching=self.kind == "branching")}

    def data(self):
        pairs = list(zip(*examples(), strict=True))
        return {"train": st.Data(pairs, shuffle=False), "val": pairs}

    def count(self, batch):
        return int((batch[1] >= 0).sum())

    def loss(self, batch, ctx):
        net = ctx.models["net"]
        hidden = net(batch[0])
        before = self.blocks_in_memory(net)
        weight, bias = net.head.parameters()  # in this way, DeepSpeed doesn't notice
        if self.kind != "untied":
            weight, bias = net.head.weight, net.head.bias
        loss = st.chunked_cross_entropy(hidden, weight, batch[1], bias=bias, softcap=3.0, chunk_size=3)
        if self.kind == "also called":  # ZeRO-3 then prefetches the head, while the loss reads it
            loss = loss + 0 * net.head(hidden).sum()
        self.gathered_blocks |= self.blocks_in_memory(net) > before
        return loss

    @staticmethod
    def blocks_in_memory(net):
        return sum("NOT" not in str(getattr(next(block.parameters()), "ds_status", "")) for block in net.blocks)


def train(kind, folder, backend):
    config = {"output_dir": str(folder), "backend": backend, "steps": 3, "batch_size": 7, "micro_batch_size": 2}
    config |= {"optimizer": {"type": "SGD", "lr": 0.3, "momentum": 0.9}, "eval": {"every_steps": 1}}
    task = Chunked(kind)
    return st.train(config | {"loader": {"workers": 0}}, task).metrics["val/loss"], task.gathered_blocks


KINDS = ["tied", "untied", "frozen", "branching", "also called"]


@pytest.mark.parametrize(
    ("backend", "kind"),
    thinned(
        [(backend, kind) for backend in BACKENDS for kind in KINDS],
        [(backend, kind) for backend in ENGINES for kind in KINDS if backend in ("fsdp", "zero3") or kind == "tied"],
    ),
)
def test_every_backend_trains_as_with_full_logits_in_one_process(ranks, tmp_path, backend, kind, size=2):
    net = Network(kind)
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.3, momentum=0.9)
    tokens, labels = examples()
    for batch in torch.arange(21).split(7):
        optimizer.zero_grad()
        with_logits(net(tokens[batch]), net.head.weight, labels[batch], net.head.bias, 3.0).backward()
        optimizer.step()

    loss, gathered_blocks = ranks(size).run(train, kind, tmp_path, backend)[0]
    expected = {f"net/{name}": value for name, value in net.state_dict().items()}
    assert distance(weights(tmp_path), expected) < 2e-6
    assert loss == pytest.approx(with_logits(net(tokens), net.head.weight, labels, net.head.bias, 3.0).item(), rel=1e-5)
    assert not gathered_blocks
