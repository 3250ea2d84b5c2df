"""transformers' rules for turning a checkpoint's tensors into a model's, and back."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.core_model_loading import (
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

_ONE_EXPERT = re.compile(r"(?P<module>.+)\.(?P<index>\d+)\.(?P<part>gate_proj|up_proj|down_proj)\.weight")


class Route(NamedTuple):
    target: str  # the model's tensor, or the first of those that the converter makes
    converter: Any = None  # stacks, joins, splits or reorders
    pattern: str | None = None  # which of the converter's sources this is


class Naming:
    def __init__(self, model: Any, transforms: Sequence[Any]) -> None:
        self._model = model
        self.state: dict[str, Tensor] = model.state_dict()
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}

    def renamed(self, stored: str) -> str:
        """The name that converters are shown."""
        return rename_source_key(stored, self._renamings, [])[0]

    def _resolved(self, name: str, converters: list[Any]) -> tuple[str, str | None]:
        return rename_source_key(name, [], converters, self._model.base_model_prefix, self.state)

    def route(self, renamed: str, stored: str | None = None) -> Route:
        """A stored name that the rules lead nowhere is taken as it is, if the model has it."""
        target, pattern = self._resolved(renamed, self._converters)
        if target not in self.state and stored in self.state:
            return Route(self._resolved(stored, [])[0])
        return Route(target) if pattern is None else Route(target, self._by_pattern[pattern], pattern)

    def one_expert(self, renamed: str) -> tuple[str, str, int] | None:
        """The module, the part and the expert, for the names that exporters use whatever the model's own layout."""
        if match := _ONE_EXPERT.fullmatch(renamed):
            stack = self._resolved(f"{match['module']}.down_proj", [])[0]
            if stack in self.state:
                return stack.removesuffix(".down_proj"), match["part"], int(match["index"])
        return None

    def converted(self, sources: Mapping[str, tuple[Route, Any]]) -> dict[str, Tensor]:
        """Runs one converter. `sources` has a tensor, or a function that reads it, for each stored name."""
        first = next(iter(sources.values()))[0]
        converter = copy.deepcopy(first.converter)
        for stored in sorted(sources, key=dot_natural_key):
            route, value = sources[stored]
            converter.add_tensor(route.target, stored, route.pattern, value)
        results = converter.convert(first.target, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def reverted(model: Any, transforms: Iterable[Any], state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A model's tensors as a checkpoint holds them, under these rules."""
    twin = copy.copy(model)
    twin._weight_conversions = list(transforms)
    result: dict[str, Tensor] = revert_weight_conversion(twin, state)
    return result


def transposes(transform: Any) -> bool:
    return any(isinstance(step, Transpose) for step in getattr(transform, "operations", ()))


def stacks_experts(transform: Any) -> bool:
    return any(isinstance(step, MergeModulelist) for step in getattr(transform, "operations", ()))
