"""What a checkpoint holds for each of a model's layers. Everything is checked here, before the long part of loading."""

from collections.abc import Mapping
from pathlib import Path

from gemm8._models import classes, experts
from gemm8._models.files import Stored, refusal
from gemm8._models.formats import Format
from gemm8._models.skeleton import Skeleton
from gemm8._models.stored_experts import StoredExperts, find_expert_weights
from gemm8._models.stored_layer import StoredLayer, find_stored_layer, is_narrow

_WIDE = ("F64", "F32", "BF16", "F16")


class Contents:
    def __init__(
        self, folder: Path, skeleton: Skeleton, tensors: Mapping[str, Stored], published: Format | None
    ) -> None:
        self._skeleton, self._tensors, self._published = skeleton, tensors, published
        self.quantized: dict[str, StoredLayer | StoredExperts] = {}  # by module name
        self.wide_experts: dict[str, dict[str, list[Stored]]] = {}  # by module name and part

        stacked: dict[str, list[Stored]] = {}
        for key, found in skeleton.reshaped.items():
            stacked.setdefault(key.rpartition(".")[0], []).extend(found)
        for name, found in stacked.items():
            self._add_stacked(folder, name, found)
        for key, tensor in skeleton.sources.items():
            self._add_single(key, tensor)
        if published is not None and not self.quantized:
            raise refusal(published.file, "it describes a quantised model, but no layer has an FP8 or int8 weight.")

    def _add_single(self, key: str, tensor: Stored) -> None:
        name, _, attribute = key.rpartition(".")
        module, expected = self._skeleton.model.get_submodule(name), self._skeleton.state[key]
        if tensor.dtype in _WIDE or not expected.is_floating_point():
            tensor.check_shape(expected.shape)
            return
        if not (is_narrow(tensor) and attribute == "weight" and classes.is_plain_layer(module)):
            raise tensor.refusal(f"has type {tensor.dtype}. Only a linear layer's weight may be FP8 or int8.")
        tensor.check_shape(expected.shape[::-1] if classes.is_conv1d(module) else expected.shape)
        self.quantized[name] = self._layer(name, tensor)

    def _add_stacked(self, folder: Path, name: str, found: list[Stored]) -> None:
        module = self._skeleton.model.get_submodule(name)
        known = classes.is_plain_experts(module)
        objection = experts.objection(module) if known else f"gemm8 does not know {type(module).__name__}"
        if objection is not None:
            for tensor in filter(is_narrow, found):
                raise tensor.refusal(f"has 8 bits, but cannot be loaded into {name}: {objection}.")
            return
        weights = find_expert_weights(folder, name, module, found)
        if weights["down_proj"][0].dtype in _WIDE:
            self.wide_experts[name] = weights
            return
        self.quantized[name] = StoredExperts(
            {
                part: [self._layer(f"{name}.{index}.{part}", tensor) for index, tensor in enumerate(tensors)]
                for part, tensors in weights.items()
            }
        )

    def _layer(self, name: str, weight: Stored) -> StoredLayer:
        if self._published is None:
            raise weight.refusal(f"has type {weight.dtype}, but config.json has no quantization_config.")
        recipe = self._published.recipe(name, weight.name)
        return find_stored_layer(weight, self._tensors, recipe, self._skeleton.config.get_text_config())
