"""A tiny language model under LoRA: as a task, and as a plain loop of peft and bitsandbytes that checks it."""

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import scaletrain as st

TOKENS = torch.randint(3, 20, (6, 7), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 23, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SGD = {"lr": 0.1, "momentum": 0.5}
TARGETS = ["q_proj", "v_proj", "down_proj"]


def llama(**changes):
    settings = SIZES | {"num_attention_heads": 2, "attention_bias": True, "tie_word_embeddings": True} | changes
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))


def gpt2(width=64):
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"vocab_size": 23, "n_positions": 8, "n_embd": width, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=1, eos_token_id=1))


def save_base(folder, build=llama, dtype=torch.float32, seed=0, **options):
    """No two of its tensors are alike, as norms and biases would be."""
    torch.manual_seed(seed)
    model = build()
    for parameter in model.parameters():
        parameter.detach().add_(0.05 * torch.randn_like(parameter))
    model.to(dtype).save_pretrained(folder, **options)
    return folder


def open_model(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def with_lora(model, **settings):
    settings = {"r": 2, "lora_alpha": 4, "target_modules": TARGETS, "task_type": "CAUSAL_LM"} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def start_adapters(layer):
    """The same first values on the meta device as off it, and none of them zero."""
    if hasattr(layer, "lora_embedding_A"):
        for name, parameter in layer.named_parameters():
            if name.startswith("lora_") and "magnitude" not in name and not parameter.is_meta:
                values = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(parameter.numel()))
                parameter.detach().copy_(0.1 * values)


def next_token_loss(model, tokens):
    logits = model(input_ids=tokens[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS, use_cache=False).logits


def plain_loop(model, steps):
    """The PeftModel after training. Every step sees all of TOKENS, so their order plays no part."""
    model.train().apply(start_adapters)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], **SGD)
    for _ in range(steps):
        next_token_loss(model, TOKENS).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def open_quantized(folder, kind):
    """As QLoRA is usually set up."""
    settings = {"load_in_8bit": True, "llm_int8_threshold": 0.0}
    if kind != "8bit":
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
    return open_model(folder, quantization_config=transformers.BitsAndBytesConfig(**settings), device_map="cpu")


def trainable(model):
    return {f"lm/{name}": parameter.detach() for name, parameter in model.named_parameters() if parameter.requires_grad}


class Tuning(st.Task):
    """Trains what `declare(*arguments)` gives: a model, or several by name."""

    def __init__(self, declare, *arguments):
        self.declare, self.arguments = declare, arguments

    def models(self):
        declared = self.declare(*self.arguments)
        return declared if isinstance(declared, dict) else {"lm": declared}

    def data(self):
        return {"train": st.Data(list(TOKENS)), "val": st.Data(list(TOKENS))}

    def loss(self, batch, ctx):
        return next_token_loss(ctx.models["lm"], batch)


def from_recipe(folder, lora=None, quantize=None, init=start_adapters):
    from scaletrain.recipes.language.model import LanguageModel

    lora = {"r": 2, "target_modules": TARGETS} if lora is None else lora
    return LanguageModel(str(folder), lora=lora, quantize=quantize).declare(transformers.ByT5Tokenizer(), init=init)


def blank():
    return with_lora(llama()).apply(start_adapters)


def from_path(weights):
    return st.Model(blank, weights=weights)


def from_path_on_meta(weights):
    return st.Model(blank, weights=weights, init=start_adapters)


def config(folder, steps, **changes):
    sizes = {"steps": steps, "batch_size": len(TOKENS), "micro_batch_size": 2, "loader": {"workers": 0}}
    return {"output_dir": str(folder), "optimizer": {"type": "SGD", **SGD}, "precision": "fp32"} | sizes | changes


def tune(folder, steps, declare, *arguments, task=Tuning, **changes):
    return st.train(config(folder, steps, **changes), task(declare, *arguments))


class OwnLora(nn.Module):
    """Adapters without peft, named as loralib names them."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(23, 8).requires_grad_(False), nn.Linear(8, 23).requires_grad_(False)
        self.lora_A, self.lora_B = nn.Parameter(torch.full((8, 2), 0.1)), nn.Parameter(torch.zeros(2, 23))

    def forward(self, input_ids, use_cache):
        hidden = self.embedding(input_ids)
        return transformers.modeling_outputs.CausalLMOutput(
            logits=self.head(hidden) + hidden @ self.lora_A @ self.lora_B
        )
