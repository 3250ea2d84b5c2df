"""Finds the plan, if there is one, that beats the default over a whole range of token counts."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch

from gemm8 import _core
from gemm8._ops.planner import Config
from gemm8._timing import queued
from gemm8._tuning.workload import Product, Workload

# The fastest plan is nearly always within this factor of the cost model's lowest estimate.
REACH = 1.3
_RIVALS, _FINALISTS = 8, 2
# Two timings of one plan differ by up to about this much.
_LEAST_SPEEDUP = 1.02
_HEAT_ROUNDS, _FINAL_ROUNDS, _TURN_SECONDS = 3, 9, 0.8e-3
# The most that a sum's order and the fast mode can change, as a share of the largest element.
_AGREEMENT = 2**-6
_TOKEN_TILE, _MOST_STEPS = 128, 4

_DEFAULT, _TWIN = "default", "twin"


class Winner(NamedTuple):
    config: Config
    speedup: float  # over the default plan, at the token count that was asked for


def best_plan(workload: Workload, tokens: int) -> Winner | None:
    product = workload.product(tokens)
    default, *others = product.candidates
    rivals = {
        str(each.config): each.config for each in others[:_RIVALS] if each.microseconds <= REACH * default.microseconds
    }
    if len(rivals) > _FINALISTS:
        rough = _times(product, rivals, _HEAT_ROUNDS)
        rivals = {
            name: rivals[name]
            for name in sorted(rivals, key=rough.__getitem__)[:_FINALISTS]
            if rough[name] < rough[_DEFAULT]
        }

    speedups = _speedups(product, rivals, _LEAST_SPEEDUP)
    for count in _checkpoints(tokens):
        if speedups:
            speedups = _never_slower(workload.product(count), rivals, speedups)
    name = max(speedups, key=speedups.__getitem__, default=None)
    return None if name is None else Winner(rivals[name], speedups[name])


def _checkpoints(tokens: int) -> list[int]:
    """The ends of the range, and the counts within it where a row of tiles fills: the default plan changes there."""
    low, high = _core.tuning_token_range(tokens)
    step = max(_TOKEN_TILE, (high + 1 - low) // _MOST_STEPS)
    return sorted({low, *range(high, low, -step)} - {tokens})


def _never_slower(product: Product, rivals: Mapping[str, Config], speedups: Mapping[str, float]) -> dict[str, float]:
    plans = {name: _as_planned(product, rivals[name]) for name in speedups}
    changed = {name: plan for name, plan in plans.items() if plan != product.candidates[0].config}
    passed = _speedups(product, changed, 1)
    return {name: speedup for name, speedup in speedups.items() if name in passed or name not in changed}


def _as_planned(product: Product, entry: Config) -> Config:
    """What the planner makes of a table's entry at this product's token count."""

    def tile(config: Config) -> tuple[object, ...]:
        return config.kernel, config.tile_n, config.splits, config.share

    alike = [each.config for each in product.candidates if tile(each.config) == tile(entry)]
    return min(alike, key=lambda config: abs(config.blocks - entry.blocks), default=product.candidates[0].config)


def _speedups(product: Product, plans: Mapping[str, Config], least: float) -> dict[str, float]:
    """Of the plans that are right and gain `least`. The default runs twice, and its better time counts."""
    plans = _agreeing(product, plans)
    if not plans:
        return {}
    times = _times(product, {**plans, _TWIN: product.candidates[0].config}, _FINAL_ROUNDS)
    speedups = {name: min(times[_DEFAULT], times[_TWIN]) / times[name] for name in plans}
    noise = max(times[_DEFAULT], times[_TWIN]) / min(times[_DEFAULT], times[_TWIN])
    return {name: speedup for name, speedup in speedups.items() if speedup >= max(least, noise)}


def _times(product: Product, plans: Mapping[str, Config], rounds: int) -> dict[str, float]:
    launches = {
        name: product.launcher(plan) for name, plan in {_DEFAULT: product.candidates[0].config, **plans}.items()
    }
    return queued.compare(launches, product.workload.device, rounds, _TURN_SECONDS)


def _agreeing(product: Product, plans: Mapping[str, Config]) -> dict[str, Config]:
    if not plans:
        return {}
    layer = product.workload.layer
    wanted = product.result(product.candidates[0].config)
    limit = wanted.abs().max() * (_AGREEMENT + torch.finfo(layer.out).eps)
    right = {name: plan for name, plan in plans.items() if product.result(plan).sub_(wanted).abs_().max() <= limit}
    for name in plans.keys() - right.keys():
        message = f"gemm8: the plan {name!r} disagrees with the default on {layer}, so it is not used."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return right
