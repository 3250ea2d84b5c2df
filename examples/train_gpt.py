"""Trains a small GPT on Python's own documentation, in bf16 or with an FP8 recipe, and saves its loss curve.

    python examples/train_gpt.py bf16 row tensor block delayed --out curves
    python examples/train_plot.py curves

Every run starts from the same weights and sees the same batches.
"""

import argparse
import json
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F

import gemm8.training

RUNS = ("bf16", "row", "tensor", "block", "delayed")
VOCABULARY = 256  # bytes
HEADS = 4
LEARNING_RATE = 1e-3


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width, layers, context):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.tokens(tokens) + self.positions))


def load_text(device):
    """The bytes to train on, and the last twentieth to hold out. Several topics share one text, which counts once."""
    text = "\n".join(dict.fromkeys(topics.values())).encode()
    tokens = torch.tensor(list(text), device=device)
    return tokens.tensor_split([len(tokens) * 19 // 20])


def loss_on(model, windows):
    with torch.autocast(windows.device.type, torch.bfloat16):
        logits = model(windows[:, :-1])
    return F.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def warm_up_and_decay(progress):
    return min(10 * progress, 0.55 + 0.45 * math.cos(math.pi * progress))


def train(run, args):
    torch.manual_seed(0)
    model = GPT(args.width, args.layers, args.context).to(args.device)
    if run != "bf16":
        gemm8.training.convert(model, run, skip="head")  # All the rest is an ordinary training loop.

    text, held_out = load_text(args.device)
    windows = text.unfold(0, args.context + 1, 1)
    batches = torch.randint(len(windows), (args.steps, args.batch)).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: warm_up_and_decay((step + 1) / args.steps))
    losses = []
    for batch in batches:
        loss = loss_on(model, windows[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())

    with torch.no_grad():
        held_out_loss = loss_on(model, held_out.unfold(0, args.context + 1, args.context))
    return {
        "device": torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "CPU",
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "losses": torch.stack(losses).tolist(),
        "held_out_loss": held_out_loss.item(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--out", type=Path, default="curves", help="the folder that gets a JSON file for each run")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    for name, default in {"steps": 600, "batch": 32, "context": 128, "width": 256, "layers": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    for run in args.runs:
        curve = train(run, args)
        (args.out / f"{run}.json").write_text(json.dumps(curve))
        print(f"{run}: held-out loss {curve['held_out_loss']:.4f}", flush=True)


if __name__ == "__main__":
    main()
