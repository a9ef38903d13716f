"""Jobs whose examples choose their own paths through the model. Nothing here imports scaletrain."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import jobs
from architectures import TEXT


def for_rows(chosen, layer, x):
    """`layer` applied to the chosen rows, and not called if there are none."""
    if not chosen.any():
        return x
    return x.index_put((chosen,), layer(x[chosen]).to(x.dtype))


class Experts(nn.Module):
    """A block that branches inside, with a scalar, and with a loss that doesn't leave by the return value."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(7, 3)
        self.experts = nn.ModuleList(nn.Linear(7, 7) for _ in range(4))  # the router never picks the last
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        scores = self.router(x).float().softmax(1)
        self.confidence = scores.amax(1).sum()
        mixed = x
        for number, expert in enumerate(self.experts):
            mixed = for_rows(scores.argmax(1) == number, expert, mixed)
        return x + self.gain * mixed.tanh() * scores.amax(1, keepdim=True)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(5, 7)
        self.blocks = nn.ModuleList([jobs.Block(7), Experts(), jobs.Block(7), Experts(), jobs.Block(7), jobs.Block(7)])
        self.blocks[2].requires_grad_(False)
        self.last = nn.Linear(7, 5)
        self.rare_head = nn.Linear(5, 5)

    def forward(self, x, routes, call):
        x = self.first(x)
        extra = 0
        for turn in routes.T:
            for number, block in enumerate(self.blocks):
                x = for_rows(turn == number, lambda rows, block=block: call(block, rows), x)
                if isinstance(block, Experts) and (turn == number).any():
                    extra = extra + vars(block).pop("confidence")
        return for_rows(routes[:, 0] == 0, self.rare_head, self.last(x)), extra / len(x)


class Routes(jobs.Job):
    """Each example runs up to three blocks, in any order and some twice. None runs the last block."""

    branching = True
    clip = 0.9
    seed = 0

    def modules(self):
        return {"net": Routed()}

    def examples(self):
        routes = torch.randint(-2, 5, (jobs.EXAMPLES, 3), generator=torch.Generator().manual_seed(self.seed))
        routes[2:4] = -1  # a micro-batch without any block
        return [example | {"route": route} for example, route in zip(super().examples(), routes, strict=True)]

    def call(self, block, x):
        return block(x)

    def loss(self, models, batch, cache):
        output, extra = models["net"](batch["z"], batch["route"], self.call)
        return F.mse_loss(output.float(), batch["x"]) - 0.1 * extra


class OwnCheckpointing(Routes):
    def call(self, block, x):
        if isinstance(block, Experts):
            return block(x)
        return checkpoint(lambda rows: block(block(rows)), x, use_reentrant=False)


class WeightsFromOutside(Routes):
    """Only some micro-batches call a block's layer directly, or compute with its weight."""

    def loss(self, models, batch, cache):
        block = models["net"].blocks[5]
        wide = F.pad(batch["z"], (0, 2))
        wide = for_rows(batch["route"][:, 1] == 1, lambda rows: block.down(block.up(rows)), wide)
        wide = for_rows(batch["route"][:, 1] == 2, lambda rows: rows * block.norm.weight, wide)
        return super().loss(models, batch, cache) + 0.1 * wide.square().mean()


class Boxed(jobs.Block):
    """It returns an object that no engine can look into, and uses a weight once more after that."""

    def forward(self, x):
        box = SimpleNamespace(value=super().forward(x))
        self.extra = self.up(x).square().mean()
        return box


class SideDoors(Routes):
    """Nothing reaches the loss as a block's plain return value."""

    def modules(self):
        return {"net": nn.ModuleList(Boxed(5) for _ in range(3))}

    def loss(self, models, batch, cache):
        first, second, third = models["net"]
        x = for_rows(batch["route"][:, 0] > 1, lambda rows: second(rows).value, first(batch["z"]).value)
        features = []
        with third.down.register_forward_hook(lambda layer, inputs, output: features.append(output)):
            third(x)
        return F.mse_loss(features[0].float(), batch["x"]) + first.extra


class Towers(Routes):
    """One loss for two optimizers. Some examples go through the second model, some through a frozen one."""

    frozen = ("teacher",)

    def modules(self):
        return {"net": jobs.stack(5, 5), "tower": jobs.stack(5, 5), "teacher": jobs.stack(5, 5)}

    def updates(self, step):
        return [(["net", "tower"], self.loss)]

    def loss(self, models, batch, cache):
        route = batch["route"]
        x = for_rows(route[:, 0] > 1, models["tower"], batch["z"])
        x = for_rows(route[:, 1] > 1, models["teacher"], models["net"](x))
        return F.mse_loss(for_rows(route[:, 2] > 2, models["tower"], x).float(), batch["x"])


class SomePenalties(jobs.PenaltyGan):
    """The gradient penalty applies to some examples only."""

    branching = True

    def critic_loss(self, models, batch, cache):
        with torch.no_grad():
            fake = models["g"](batch["z"])
        loss = models["d"](fake).mean() - models["d"](batch["x"]).mean()
        chosen = batch["x"][batch["t"][:, 0] > 0.6].requires_grad_()
        if not len(chosen):
            return loss
        (slope,) = torch.autograd.grad(models["d"](chosen).sum(), chosen, create_graph=True)
        return loss + (slope.norm(dim=1) - 1).square().sum() / len(fake)


class Llava(jobs.Job):
    """No flag is given. Most micro-batches, and one whole step, have no image."""

    optimizer = jobs.SGD | {"lr": 0.05}
    image_token = 22
    with_image = (0, 5, 6, 16, 21)

    def modules(self):
        from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

        sizes = {key: value for key, value in TEXT.items() if key != "vocab_size"}
        vision = CLIPVisionConfig(**sizes, image_size=8, patch_size=4, num_channels=1)
        config = LlavaConfig(vision_config=vision, text_config=LlamaConfig(**TEXT), image_token_index=self.image_token)
        return {"net": LlavaForConditionalGeneration(config)}

    def examples(self):
        generator = torch.Generator().manual_seed(2)
        examples = []
        for number in range(jobs.EXAMPLES):
            tokens = torch.randint(self.image_token, (8,), generator=generator)
            if number in self.with_image:
                tokens[1:5] = self.image_token
            examples.append({"tokens": tokens, "image": torch.randn(1, 8, 8, generator=generator)})
        return examples

    def loss(self, models, batch, cache):
        tokens = batch["tokens"]
        has_image = tokens[:, 1] == self.image_token
        images = batch["image"][has_image] if has_image.any() else None
        return models["net"](input_ids=tokens, pixel_values=images, labels=tokens).loss


class Mixtral(Llava):
    """No flag is given. A micro-batch's few tokens reach different numbers of the twelve experts."""

    def modules(self):
        from transformers import MixtralConfig, MixtralForCausalLM

        experts = {"num_local_experts": 12, "num_experts_per_tok": 2, "experts_implementation": "eager"}
        return {"net": MixtralForCausalLM(MixtralConfig(**TEXT, **experts, num_key_value_heads=1))}

    def loss(self, models, batch, cache):
        tokens = batch["tokens"][:, :4]
        return models["net"](input_ids=tokens, labels=tokens).loss
