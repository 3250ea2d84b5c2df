"""Trains a small mixture of experts from transformers, in bf16 or in FP8, with activation checkpointing.

    python examples/train_moe.py bf16 row block

Every run starts from the same weights and sees the same batches. Its last steps are then repeated from a saved state,
to show whether a resumed run has the same bits.
"""

import argparse
import io

import torch
import transformers
from torch.nn import functional as F
from train_gpt import HEADS, LEARNING_RATE, VOCABULARY, load_text, warm_up_and_decay

import gemm8.training


def build(run, args):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        moe_intermediate_size=args.width,
        num_experts=args.experts,
        num_experts_per_tok=2,
        use_cache=False,
    )
    # The fused kernels of attention add their gradients in no fixed order, and PyTorch's `grouped_mm` ignores autocast.
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **options).to(args.device).train()
    model.gradient_checkpointing_enable()
    if run != "bf16":
        gemm8.training.convert(model, run, skip="lm_head")
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def loss_on(model, windows):
    with torch.autocast(windows.device.type, torch.bfloat16):
        logits = model(windows[:, :-1]).logits
    return F.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


def train(run, args):
    text, held_out = load_text(args.device)
    windows = text.unfold(0, args.context + 1, 1)
    batches = torch.randint(len(windows), (args.steps, args.batch), generator=torch.Generator().manual_seed(0))
    batches = batches.to(args.device)

    def take_steps(model, optimizer, steps):
        for step in steps:
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * warm_up_and_decay((step + 1) / args.steps)
            loss_on(model, windows[batches[step]]).backward()
            optimizer.step()
            optimizer.zero_grad()

    first, resumed, file, saved_at = build(run, args), build(run, args), io.BytesIO(), args.steps * 9 // 10
    take_steps(*first, range(saved_at))
    torch.save([each.state_dict() for each in first], file)
    file.seek(0)
    for each, state in zip(resumed, torch.load(file), strict=True):
        each.load_state_dict(state)
    for each in first, resumed:
        take_steps(*each, range(saved_at, args.steps))
    with torch.no_grad():
        loss = loss_on(first[0], held_out.unfold(0, args.context + 1, args.context)).item()
    return loss, all(map(torch.equal, first[0].parameters(), resumed[0].parameters()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", choices=("bf16", "row", "block"))
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    for name, default in {"steps": 300, "batch": 32, "context": 128, "width": 256, "layers": 2, "experts": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    for run in args.runs:
        loss, same = train(run, args)
        print(f"{run}: held-out loss {loss:.4f}; resumed with {'the same' if same else 'other'} bits", flush=True)


if __name__ == "__main__":
    main()
