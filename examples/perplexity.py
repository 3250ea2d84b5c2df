"""A language model's perplexity on English prose, as it comes and after gemm8.convert.

python examples/perplexity.py openai-community/gpt2
"""

import argparse
import copy
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gemm8

# Chapters I and II of Lewis Carroll's Alice's Adventures in Wonderland (1865, public domain), from the Canterbury
# corpus, with plain quotes and a paragraph to a line. Any edit changes the figures in docs/models.md.
TEXT = Path(__file__).with_name("alice.txt")
WINDOW = 512
FORMATS = {
    "row": {},
    "block": {"scaling": "block"},
    "int4": {"weight_dtype": torch.int4},
    "uint4-32": {"weight_dtype": torch.uint4, "group_size": 32},
}


def windows(name, tokens):
    """From the start of the text, for as far as it goes."""
    ids = AutoTokenizer.from_pretrained(name)(TEXT.read_text(encoding="utf-8"), verbose=False).input_ids
    return torch.tensor(ids).unfold(0, WINDOW, WINDOW)[: math.ceil(tokens / WINDOW)].split(1)


@torch.no_grad()
def perplexity(model, batches):
    losses = [model(ids.to(model.device), labels=ids.to(model.device)).loss.item() for ids in batches]
    return math.exp(sum(losses) / len(losses))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--tokens", type=int, default=4096, help="how many to score (default: %(default)s)")
    args = parser.parse_args()

    batches = windows(args.model, args.tokens)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    baseline = perplexity(original, batches)
    print(f"{args.model}, {len(batches) * WINDOW} tokens\n{'float32':>8} {baseline:8.3f}")
    for name, options in FORMATS.items():
        result = perplexity(gemm8.convert(copy.deepcopy(original), report=None, **options), batches)
        print(f"{name:>8} {result:8.3f} {result / baseline - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
