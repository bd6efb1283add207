"""Fine-tunes a language model under FSDP2. Kill it at any time, and any number of ranks resumes it.

    torchrun --nproc-per-node 2 examples/torch_fsdp.py s3://my-bucket/run [MODEL]

MODEL is the name or the folder of a GPT-2, and by default distilgpt2.
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from tffs import checkpoint


def build(name):
    model = AutoModelForCausalLM.from_pretrained(name).train()
    for block in model.transformer.h:
        fully_shard(block)
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def train_step(step, model, optimizer, schedule):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())  # For the data and dropout.
    tokens = torch.randint(model.config.vocab_size, (2, 16), device=model.device)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()


def train(directory, name="distilbert/distilgpt2", steps=6):
    state = build(name)
    with checkpoint.CheckpointManager(directory, max_to_keep=2, distributed=True) as manager:
        restored = manager.restore(into=state)
        for step in range(restored.step + 1 if restored else 1, steps + 1):
            train_step(step, **state)
            if step % 2 == 0:
                manager.save_async(step, state)
    return state


if __name__ == "__main__":
    dist.init_process_group()
    train(*sys.argv[1:3])
    dist.destroy_process_group()
