"""What a checkpoint holds for each of a model's layers. Everything is checked here, before the long part of loading."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from gemm8._checkpoints.assembly import Assembly
from gemm8._checkpoints.files import WIDE_DTYPES, Stored, refusal
from gemm8._checkpoints.formats import Format
from gemm8._checkpoints.matrix import find_matrix, k_last
from gemm8._checkpoints.rows import Numbering, Piece
from gemm8._models import linears
from gemm8._models.choice import is_layer, objection
from gemm8._models.naming import Naming, Route, stacks_experts, transposes
from gemm8._models.replace import parameters_of
from gemm8._modules.experts_probe import form_of, shapes_of

_LAST_INDEX = re.compile(r"(.*\.)\d+(\..*)")

_Group = dict[Stored, Route]  # the tensors that transformers would make one or more of the model's from


class Contents:
    def __init__(self, model: Any, naming: Naming, tensors: Mapping[str, Stored], published: Format | None) -> None:
        packed = [] if published is None else published.packed(tensors)
        self.renamed = {name: naming.renamed(name) for name in (*tensors, *(each.name for each in packed))}
        replaced = {each.codes.name for each in packed}
        tensors = {name: x for name, x in tensors.items() if name not in replaced} | {x.name: x for x in packed}
        self._model, self._naming, self._tensors, self._published = model, naming, tensors, published
        self._pieces: dict[str, dict[str, list[Piece]]] = defaultdict(dict)  # by layer and part

        groups: dict[str, _Group] = defaultdict(dict)
        one_by_one: dict[str, dict[tuple[str, int], Stored]] = defaultdict(dict)
        routes = {tensor: naming.route(self.renamed[name], name) for name, tensor in tensors.items()}
        for tensor in routes:
            if expert := naming.one_expert(self.renamed[tensor.name]):
                one_by_one[expert[0]][expert[1:]] = tensor
        for name, found in one_by_one.items():
            if any(tensor.is_narrow for tensor in found.values()):
                self._add_one_by_one(name, found)
                for tensor in found.values():
                    del routes[tensor]
        for tensor, route in routes.items():
            if route.target in naming.state:
                groups[route.target][tensor] = route
        for target, group in groups.items():
            self._add_group(target, group)

        self.quantized = {name: self._assembly(name, parts) for name, parts in self._pieces.items()}
        if published is not None and not self.quantized:
            raise refusal(published.file, "it describes a quantised model, but no layer has a weight of 8 or 4 bits.")

    def _add_one_by_one(self, name: str, found: Mapping[tuple[str, int], Stored]) -> None:
        """Experts in 8 bits, under the names that need none of the model's converters."""
        first = next(tensor for tensor in found.values() if tensor.is_narrow)
        shapes = self._shapes(f"{name}.down_proj", first)
        count = shapes["down_proj"][0]
        for (part, index), tensor in found.items():
            if part not in shapes or index >= count:
                raise tensor.refusal(f"has no place among the {count} experts that config.json gives {name}.")
        _check_types(list(found.values()))
        prefix = first.name.rsplit(".", 3)[0]
        for part, shape in shapes.items():
            pieces = self._pieces[name][part] = []
            for index in range(count):
                if (part, index) not in found:
                    raise _lacking(first, f"{prefix}.{index}.{part}.weight", count)
                found[part, index].check_shape(shape[1:])
                pieces.append(Piece(self._matrix(f"{name}.{index}.{part}", found[part, index]), range(shape[1])))

    def _add_group(self, target: str, group: _Group) -> None:
        (first, route), expected = next(iter(group.items())), self._naming.state[target]
        if stacks_experts(route.converter) and len(route.converter.target_patterns) == 1:
            _check_experts(list(group), len(expected))
        narrow = [tensor for tensor in group if tensor.is_narrow]
        if not (narrow and expected.is_floating_point()):
            if route.converter is None and expected.is_floating_point() and first.dtype not in WIDE_DTYPES:
                raise first.refusal(f"has type {first.dtype}, but a weight is FP8, int8, or a wider float.")
            if route.converter is None:
                first.check_shape(expected.shape)
            return
        _check_types(list(group))
        self._shapes(target, first)
        if route.converter is None or transposes(route.converter):
            self._add_whole(target, first, route)
        else:
            self._add_converted(group)

    def _add_whole(self, target: str, tensor: Stored, route: Route) -> None:
        """One tensor for one parameter. Either may have K before N."""
        name, expected = target.rpartition(".")[0], self._naming.state[target].shape
        module, steps = self._model.get_submodule(name), getattr(route.converter, "operations", ())
        if len(steps) > 1:
            raise tensor.refusal("is quantised, but transformers reorders it in a way that its scales cannot follow.")
        flipped = any(not (step.check_dims and tensor.shape == expected) for step in steps)
        form = form_of(module)
        if linears.is_conv1d(module):  # Its weight is stored as any other layer's, since its scales are.
            expected = expected[::-1]
        tensor.check_shape(k_last(expected, flipped))
        transposed = flipped != (form is not None and form.transposed)
        matrix = self._matrix(
            self._name(target), tensor, joined_parts(name, tensor.shape[0], self._model.config), transposed
        )
        numbering = Numbering([matrix], [matrix.shape])
        self._add_rows(target, numbering, numbering.stand_in(0))

    def _add_converted(self, group: _Group) -> None:
        """The converter runs on the rows' numbers, so that the bytes are read once, and their scales can follow."""
        tensors, first = list(group), next(iter(group))
        numbering = Numbering(tensors, [tensor.shape for tensor in tensors])
        try:
            moved = self._naming.converted({x.name: (group[x], numbering.stand_in(i)) for i, x in enumerate(tensors)})
        except Exception as error:  # Its steps fail in many ways.
            raise first.refusal(f"does not fit the model that config.json describes: {error!r}") from error
        for target, numbers in moved.items():
            self._shapes(target, first)
            expected, form = self._naming.state[target].shape, form_of(self._layer(target))
            if not Numbering.has_whole_rows(numbers) or (form is not None and form.transposed):
                raise first.refusal(
                    "is quantised, but transformers reorders it in a way that its scales cannot follow."
                )
            for tensor in tensors:
                if (shape := (*numbers.shape[:-1], tensor.shape[-1])) != expected:
                    raise tensor.refusal(f"makes {target} {list(shape)}, but config.json makes it {list(expected)}.")

        # A tensor that is split may have a scale for each of the layers in it.
        parts = [len(numbers) for numbers in sorted(moved.values(), key=lambda numbers: int(numbers.min()))]
        layer = self._name(next(iter(moved)))
        matrices = [self._matrix(layer, tensor, parts if len(tensors) == 1 else ()) for tensor in tensors]
        numbering = Numbering(matrices, [matrix.shape for matrix in matrices])
        for target, numbers in moved.items():
            self._add_rows(target, numbering, numbers)

    def _add_rows(self, target: str, numbering: Numbering, numbers: Tensor) -> None:
        name, _, parameter = target.rpartition(".")
        form = form_of(self._layer(target))
        for part, each in ({parameter: numbers} if form is None else form.split(parameter, numbers, 1)).items():
            self._pieces[name][part] = numbering.pieces(each)

    def _name(self, target: str) -> str:
        """What a format's settings call its layer. They know experts only one by one, and the first stands for all."""
        layer, _, parameter = target.rpartition(".")
        return layer if parameter == "weight" else f"{layer}.0.{parameter.removeprefix('gate_')}"

    def _layer(self, target: str) -> Any:
        return self._model.get_submodule(target.rpartition(".")[0])

    def _shapes(self, target: str, tensor: Stored) -> Mapping[str, Sequence[int]]:
        """Of the parts of the layer that has this parameter, if it can hold the tensor."""
        layer = self._layer(target) if target in self._naming.state else None
        if layer is None or not is_layer(layer) or target.rpartition(".")[2] not in parameters_of(layer):
            raise tensor.refusal(
                f"has type {tensor.dtype}. Only linear layers and experts may be FP8, int8 or of 4 bits."
            )
        if reason := objection(layer, ("meta",)):
            raise tensor.refusal(f"is quantised, but cannot be loaded into {target}: {reason}.")
        form = form_of(layer)
        return {"weight": linears.shape_of(layer)} if form is None else shapes_of(layer, form)

    def _matrix(self, layer: str, weight: Stored, parts: Sequence[int] = (), transposed: bool = False) -> Any:
        if self._published is None:
            raise weight.refusal(f"has type {weight.dtype}, but config.json has no quantization_config.")
        matrix = find_matrix(weight, self._tensors, self._published.recipe(layer, weight.name), parts, transposed)
        # GPTQ's exporters give a bias of zeros to layers that have none.
        bias = self._tensors.get(weight.name.removesuffix("weight") + "bias") if matrix.recipe.four_bits else None
        if bias and self._naming.route(self.renamed[bias.name]).target not in self._naming.state:
            return matrix if bias.read().any() else replace(matrix, beside=(bias, *matrix.beside))
        return matrix

    def _assembly(self, name: str, parts: Mapping[str, list[Piece]]) -> Assembly:
        first = next(iter(parts.values()))[0].source.weight
        shapes = self._shapes(f"{name}.{parameters_of(self._model.get_submodule(name))[0]}", first)
        for part in shapes.keys() - parts.keys():
            raise first.refusal(f"is quantised, but the files lack a quantised {part} of {name}. They must agree.")
        return Assembly(parts, shapes)


def _check_types(tensors: Sequence[Stored]) -> None:
    first = next(tensor for tensor in tensors if tensor.is_narrow)
    for tensor in tensors:
        if tensor.dtype != first.dtype:
            raise tensor.refusal(f"has type {tensor.dtype}, but {first.name} has {first.dtype}. They must agree.")


def _check_experts(tensors: Sequence[Stored], count: int) -> None:
    """transformers stacks whichever it finds."""
    by_name = {tensor.name: tensor for tensor in tensors}
    kinds = {match.groups(): tensor for tensor in tensors if (match := _LAST_INDEX.fullmatch(tensor.name))}
    for (before, after), example in kinds.items():
        for name in (f"{before}{index}{after}" for index in range(count)):
            if name not in by_name:
                raise _lacking(example, name, count)
            if by_name[name].shape != example.shape:
                shapes = f"{list(by_name[name].shape)}, but {example.name} has {list(example.shape)}"
                raise by_name[name].refusal(f"has shape {shapes}. They must agree.")


def _lacking(example: Stored, name: str, count: int) -> Exception:
    return refusal(example.file.parent, f"its files lack {name}, and config.json has {count} experts.")


def joined_parts(layer: str, rows: int, config: Any) -> list[int]:
    """The heights of the projections that a model keeps joined, and that an exporter may have scaled apart."""
    if layer.endswith("gate_up_proj") and rows % 2 == 0:
        return [rows // 2] * 2
    config = config.get_text_config() if layer.endswith(("qkv_proj", "c_attn")) else None
    if isinstance(heads := getattr(config, "num_attention_heads", None), int):
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head, remainder = divmod(rows, heads + 2 * kv_heads)
        if not remainder:
            return [heads * head, kv_heads * head, kv_heads * head]
    return []
