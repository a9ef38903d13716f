"""Tiny transformers, diffusers and peft models of many families, as jobs. Nothing here imports scaletrain."""

import torch
import torch.nn.functional as F

import jobs

TEXT = {"vocab_size": 23, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**TEXT, attention_bias=True))


def gemma():
    from transformers import Gemma2Config, Gemma2ForCausalLM

    return Gemma2ForCausalLM(Gemma2Config(**TEXT, num_key_value_heads=1, head_dim=8, tie_word_embeddings=True))


def qwen3_moe():
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    experts = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(**TEXT, **experts, num_key_value_heads=1))


def mamba():
    from transformers import MambaConfig, MambaForCausalLM

    return MambaForCausalLM(MambaConfig(vocab_size=23, hidden_size=8, state_size=4, num_hidden_layers=2))


def bert():
    from transformers import BertConfig, BertForMaskedLM

    return BertForMaskedLM(BertConfig(**TEXT, **NO_DROPOUT, max_position_embeddings=8))


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 23, "d_model": 16, "d_kv": 8, "d_ff": 20, "num_layers": 2, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    return ViTForImageClassification(ViTConfig(**TEXT, image_size=8, patch_size=4, num_channels=1, num_labels=3))


def convnext():
    from transformers import ConvNextConfig, ConvNextForImageClassification

    sizes = {"num_channels": 1, "patch_size": 2, "num_stages": 2, "hidden_sizes": [4, 8], "depths": [2, 2]}
    return ConvNextForImageClassification(ConvNextConfig(**sizes, num_labels=3, layer_scale_init_value=0.5))


def whisper():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 20}
    stacks = {f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in sizes.items()}
    tokens = {f"{kind}_token_id": 0 for kind in ("pad", "bos", "eos", "decoder_start")}
    positions = {"max_source_positions": 4, "max_target_positions": 8, "num_mel_bins": 8}
    config = WhisperConfig(vocab_size=23, d_model=16, begin_suppress_tokens=None, **stacks, **tokens, **positions)
    return WhisperForConditionalGeneration(config)


def unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    sizes = {"block_out_channels": [4, 8], "layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 4}
    return UNet2DModel(sample_size=8, in_channels=1, out_channels=1, **blocks, **sizes)


def dit():
    from diffusers import DiTTransformer2DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 2, "num_embeds_ada_norm": 3}
    model = DiTTransformer2DModel(sample_size=8, in_channels=1, norm_num_groups=2, **sizes)
    for block in model.transformer_blocks:
        block.norm1.emb.class_embedder.dropout_prob = 1e-12  # it drops labels at random, and at zero it loses a row
    return model


def vae():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return AutoencoderKL(1, 1, block_out_channels=[4, 8], latent_channels=2, norm_num_groups=2, **blocks)


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    return get_peft_model(llama(), config)


def prompt_tuning():
    from peft import PromptTuningConfig, get_peft_model

    return get_peft_model(llama(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def predict_tokens(net, batch):
    return net(input_ids=batch["tokens"], labels=batch["tokens"]).loss


def classify(net, batch):
    return net(pixel_values=batch["image"], labels=batch["label"]).loss


def transcribe(net, batch):
    return net(input_features=batch["image"][:, 0], labels=batch["tokens"]).loss


def denoise(net, batch):
    return F.mse_loss(net(batch["image"], batch["tokens"][:, 0]).sample, batch["image"])


def denoise_by_class(net, batch):
    return F.mse_loss(net(batch["image"], batch["tokens"][:, 0], batch["label"]).sample, batch["image"])


def reconstruct(net, batch):
    posterior = net.encode(batch["image"]).latent_dist
    return F.mse_loss(net.decode(posterior.mode()).sample, batch["image"]) + 0.01 * posterior.kl().mean()


LOSSES = {
    **dict.fromkeys([llama, gemma, qwen3_moe, mamba, bert, t5, lora, prompt_tuning], predict_tokens),
    **dict.fromkeys([vit, convnext], classify),
    whisper: transcribe,
    unet: denoise,
    dit: denoise_by_class,
    vae: reconstruct,
}


class Architecture(jobs.Job):
    """`builder` is one of the keys of LOSSES."""

    optimizer = jobs.SGD | {"lr": 0.02}

    def modules(self):
        return {"net": self.builder()}

    def examples(self):
        generator = torch.Generator().manual_seed(2)
        tokens = torch.randint(1, 23, (jobs.EXAMPLES, 6), generator=generator)
        images = torch.randn(jobs.EXAMPLES, 1, 8, 8, generator=generator)
        return [{"tokens": row, "image": image, "label": row[1] % 3} for row, image in zip(tokens, images, strict=True)]

    def loss(self, models, batch, cache):
        return LOSSES[self.builder](models["net"], batch)
