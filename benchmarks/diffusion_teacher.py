"""Train the small Fashion-MNIST diffusion model that `diffusion.py` distils. Tutee plays no part in this."""

import time
from pathlib import Path

import numpy as np
import torch
from common import parser
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from fashion import read
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

BATCH = 64


def main():
    arguments = parser(__doc__, "Fashion-MNIST's four .gz files")
    arguments.add_argument("--out", type=Path, required=True)
    arguments.add_argument("--steps", type=int, default=4000)
    given = arguments.parse_args()
    images = torch.from_numpy(np.stack(read(given.data, "train")[0]))[:, None] / 127.5 - 1
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3}
    shape = {"block_out_channels": [16, 32, 64], "layers_per_block": 1, "norm_num_groups": 8, "attention_head_dim": 32}
    unet = UNet2DModel(28, 1, 1, **blocks, **shape).to(memory_format=torch.channels_last)
    scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
    average = AveragedModel(unet, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    optimizer = torch.optim.AdamW(unet.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, given.steps, pct_start=0.05)
    began = time.perf_counter()
    for step in range(given.steps):
        clean, times = images[torch.randint(len(images), (BATCH,))], torch.randint(1000, (BATCH,))
        noise = torch.randn_like(clean)
        with torch.autocast("cpu", torch.bfloat16):
            output = unet(scheduler.add_noise(clean, noise, times), times).sample
        loss = (output - scheduler.get_velocity(clean, noise, times)).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        average.update_parameters(unet)
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f} after {time.perf_counter() - began:.0f} s", flush=True)
    DDPMPipeline(average.module.to(memory_format=torch.contiguous_format), scheduler).save_pretrained(given.out)


if __name__ == "__main__":
    main()
