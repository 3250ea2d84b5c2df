"""Compares the curves that train_gpt.py saved with its bf16 run, and draws them. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

WINDOW = 25  # steps in a moving average


def smoothed(curve):
    window = min(WINDOW, len(curve["losses"]))
    return np.convolve(curve["losses"], np.ones(window) / window, "valid")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="train_gpt.py's --out")
    parser.add_argument("--out", type=Path, default="training.svg", help="default: %(default)s")
    args = parser.parse_args()

    curves = {path.stem: json.loads(path.read_text()) for path in sorted(args.folder.glob("*.json"))}
    if "bf16" not in curves:
        parser.error(f"{args.folder} has no bf16.json. Run: train_gpt.py bf16 --out {args.folder}")
    baseline = curves["bf16"]
    if any(len(curve["losses"]) != len(baseline["losses"]) for curve in curves.values()):
        parser.error(f"the runs in {args.folder} differ in length. Give them all the same --steps.")
    steps = np.arange(1, len(baseline["losses"]) + 1)[-len(smoothed(baseline)) :]

    plt.rcParams["svg.fonttype"] = "none"
    figure, (losses, gaps) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    print("run      final loss      held-out loss")
    for run, curve in curves.items():
        loss, held_out = smoothed(curve), curve["held_out_loss"]
        gap = loss / smoothed(baseline) - 1
        print(f"{run:8} {loss[-1]:.4f} {gap[-1]:+.2%}   {held_out:.4f} {held_out / baseline['held_out_loss'] - 1:+.2%}")
        losses.plot(steps, loss, linewidth=1, label=run)
        gaps.plot(steps, 100 * gap, linewidth=1)
    losses.set(xlabel="step", ylabel=f"training loss, mean of {WINDOW} steps")
    gaps.set(xlabel="step", ylabel="above bf16, %")
    losses.legend()
    figure.suptitle(f"A GPT of {baseline['parameters'] / 1e6:.1f} million parameters, {baseline['device']}")
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
