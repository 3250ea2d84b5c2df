"""A language model's perplexity on Python's own documentation, as it comes and after gemm8.convert.

python examples/perplexity.py openai-community/gpt2 --tokens 8192
"""

import argparse
import copy
import math
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gemm8

WINDOW = 512


def windows(name, tokens):
    """Evenly spread over the text."""
    ids = torch.tensor(
        AutoTokenizer.from_pretrained(name)("\n".join(dict.fromkeys(topics.values())), verbose=False).input_ids
    )
    every = ids.unfold(0, WINDOW, WINDOW)
    return every[torch.linspace(0, len(every) - 1, math.ceil(tokens / WINDOW)).long()].split(1)


@torch.no_grad()
def perplexity(model, batches):
    losses = [model(ids.to(model.device), labels=ids.to(model.device)).loss.item() for ids in batches]
    return math.exp(sum(losses) / len(losses))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--tokens", type=int, default=8192, help="how many to score (default: %(default)s)")
    args = parser.parse_args()

    batches = windows(args.model, args.tokens)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    baseline = perplexity(original, batches)
    print(f"{args.model}, {len(batches) * WINDOW} tokens\n{'float32':>8} {baseline:8.3f}")
    for scaling in ("row", "block"):
        result = perplexity(gemm8.convert(copy.deepcopy(original), scaling, report=None), batches)
        print(f"{scaling:>8} {result:8.3f} {result / baseline - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
