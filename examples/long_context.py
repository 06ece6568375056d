"""Trains a small language model on one long sequence that is shared out among processes.

    torchrun --standalone --nproc-per-node 4 examples/long_context.py --tokens 8192

Each process takes one GPU if there are any, and otherwise they all run on the CPU.
"""

import argparse
import copy
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

import attnkit
from attnkit.distributed import ring_attention, shard, ulysses_attention

VOCABULARY, HEADS, KV_HEADS, HEAD_DIM = 64, 8, 2, 64
WIDTH = HEADS * HEAD_DIM

Attend = Callable[..., Tensor]


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(-1, (-1, HEAD_DIM))
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=2)
        return x + self.mix(attend(q, k, v).flatten(2))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor, targets: Tensor, attention: Attend) -> Tensor:
        """The mean loss over these tokens."""
        # ALiBi counts positions in the whole sequence. Rotary embedding would take
        # shard(torch.arange(length), 0) as its positions.
        slopes = attnkit.alibi_slopes(HEADS).to(tokens.device)
        attend = partial(attention, causal=True, alibi_slopes=slopes, layout="blhd")
        with torch.autocast("cuda", torch.bfloat16) if tokens.is_cuda else nullcontext():
            x = self.embed(tokens)
            for layer in self.layers:
                x = layer(x, attend)
            return nn.functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, *inputs: Tensor | Attend
) -> Tensor:
    optimizer.zero_grad()
    loss: Tensor = model(*inputs)
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(options: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(0)
    text = torch.randint(VOCABULARY, (1, 24)).repeat(1, options.tokens // 24 + 2).to(device)
    tokens, targets = text[:, : options.tokens], text[:, 1 : options.tokens + 1]
    alone = Model().to(device)
    # Shards are equal in size, so the mean of the ranks' gradients is the whole sequence's.
    shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05) for model in (shared, alone)]
    attention = ring_attention if options.method == "ring" else ulysses_attention

    for step in range(1, options.steps + 1):
        loss = train_step(shared, optimizers[0], shard(tokens, 1), shard(targets, 1), attention)
        dist.all_reduce(loss)
        if dist.get_rank() == 0:
            line = f"step {step}: loss {loss / dist.get_world_size():.4f}"
            if options.compare:
                loss = train_step(alone, optimizers[1], tokens, targets, attnkit.attention)
                line += f" and in one process {loss:.4f}"
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=2048, help="in the whole sequence")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--method", choices=["ring", "ulysses"], default="ring")
    parser.add_argument("--compare", action="store_true", help="also train in one process")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --standalone --nproc-per-node 2")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    # The CPU side carries the check that ranks agree, so that it never waits for the GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    # The model must go before the group does: freeing the group from within it can deadlock gloo.
    train(options, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
