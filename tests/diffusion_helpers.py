"""Tiny diffusion models: one that knows its data exactly, and random pipelines of several families."""

import torch
from language_helpers import tokenizer
from torch import nn

from tutee.losses import Level, as_prediction

CENTRES, WIDTH = torch.tensor([[2.0, 0.0], [-2.0, 0.0], [0.0, 2.0], [0.0, -2.0]]), 0.3
QUICK = {"sampling_steps": 2, "teacher_steps": 8, "steps": 2, "batch_size": 2, "generations": 3, "quiet": True}


def scheduler(prediction):
    from diffusers import DDPMScheduler, FlowMatchEulerDiscreteScheduler

    return (
        FlowMatchEulerDiscreteScheduler(shift=3) if prediction == "flow" else DDPMScheduler(prediction_type=prediction)
    )


def points(count):
    generator = torch.Generator().manual_seed(0)
    return CENTRES[torch.randint(4, (count,), generator=generator)] + WIDTH * torch.randn(count, 2, generator=generator)


class Exact(nn.Module):
    """The best denoiser for `points`, plus a network that starts at zero and can learn."""

    def __init__(self, prediction):
        super().__init__()
        self.prediction = prediction
        self.register_buffer("kept", scheduler("sample").alphas_cumprod)
        self.rest = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2))
        for weight in self.rest[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, z, t):
        t = t[:, None]
        flows = self.prediction == "flow"
        alpha, sigma = (1 - t / 1000, t / 1000) if flows else (self.kept[t].sqrt(), (1 - self.kept[t]).sqrt())
        spread, gaps = (alpha * WIDTH) ** 2 + sigma**2, z[:, None] - alpha[..., None] * CENTRES
        shares = (-gaps.square().sum(-1) / 2 / spread).softmax(1)[..., None]
        x = (shares * (CENTRES + (alpha * WIDTH**2 / spread)[..., None] * gaps)).sum(1)
        return as_prediction(x, z, Level(alpha, sigma), self.prediction) + self.rest(torch.cat([z, t / 250], 1).to(z))


def pixel_pipeline(prediction="epsilon", classes=None, channels=3):
    from diffusers import DDPMPipeline, UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    small = {"layers_per_block": 1, "norm_num_groups": 2, "add_attention": False, "dropout": 0.5}
    return DDPMPipeline(
        UNet2DModel(8, channels, channels, **blocks, **small, num_class_embeds=classes), scheduler(prediction)
    )


def latent_pipeline(family):
    import diffusers
    import transformers

    torch.manual_seed(0)
    words = tokenizer("seq2seq-lm")
    words.model_max_length = 12
    text = {"vocab_size": len(words), "hidden_size": 16, "intermediate_size": 16, "projection_dim": 16}
    text = transformers.CLIPTextConfig(
        **text, num_hidden_layers=2, num_attention_heads=2, bos_token_id=2, eos_token_id=1
    )
    vae = diffusers.AutoencoderKL(block_out_channels=[4], latent_channels=4, norm_num_groups=2, shift_factor=0.1)
    parts = {"vae": vae, "text_encoder": transformers.CLIPTextModel(text), "tokenizer": words}
    if family == "flux":
        sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
        reads = {"joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": [2, 2, 4]}
        t5 = transformers.T5Config(vocab_size=len(words), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
        parts |= {
            "text_encoder_2": transformers.T5EncoderModel(t5),
            "tokenizer_2": words,
            "scheduler": scheduler("flow"),
        }
        transformer = diffusers.FluxTransformer2DModel(in_channels=16, guidance_embeds=True, **sizes, **reads)
        return diffusers.FluxPipeline(transformer=transformer, **parts)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    blocks |= {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 2}
    parts["scheduler"] = diffusers.PNDMScheduler(beta_schedule="scaled_linear", steps_offset=1)
    if family == "sd":
        unet, checks = (
            diffusers.UNet2DConditionModel(8, cross_attention_dim=16, **blocks),
            {"requires_safety_checker": False},
        )
        return diffusers.StableDiffusionPipeline(
            unet=unet, safety_checker=None, feature_extractor=None, **checks, **parts
        )
    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 40,
    }
    parts |= {"text_encoder_2": transformers.CLIPTextModelWithProjection(text), "tokenizer_2": words}
    unet = diffusers.UNet2DConditionModel(8, cross_attention_dim=32, **blocks, **added)
    return diffusers.StableDiffusionXLPipeline(unet=unet, **parts)
