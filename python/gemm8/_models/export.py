"""Lays a model's tensors out as its checkpoints do, with each quantised matrix's scales beside it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import WeightRenaming

from gemm8._checkpoints import mxfp4, rows
from gemm8._checkpoints.formats import describe
from gemm8._checkpoints.matrix import to_store
from gemm8._checkpoints.recipe import FourBits, Recipe, Settings
from gemm8._models import linears
from gemm8._models.contents import joined_parts
from gemm8._models.naming import Naming, reverted, transposes
from gemm8._modules import four_bits, offload, scheme
from gemm8._modules.experts import Experts
from gemm8._modules.experts_form import Form
from gemm8._modules.experts_probe import form_of
from gemm8._modules.frozen import Frozen
from gemm8._modules.linear import Linear
from gemm8._modules.storage import standalone
from gemm8._ops.quantized import Quantized, Quantized4


@dataclass(frozen=True, eq=False)
class _Weight:
    """A linear layer's, or one part of all of a module's experts."""

    layer: str
    parameter: str  # that it is, or is a half of, in the original model
    part: str | None
    data: Tensor
    frozen: Frozen | None = None  # if it is quantised
    scale: Any = None
    input_scale: Tensor | None = None

    def in_four_bits(self) -> Quantized4:
        assert self.frozen is not None
        assert self.frozen._layout is not None
        return self.frozen._layout.weight([self._fetch(name) for name in four_bits.BUFFERS])

    def order_of(self, piece: rows.Piece) -> Tensor | None:
        order = self._fetch("input_order")
        return order if order is None or order.dim() == 1 else order[int(piece.rows[0]) // self.data.shape[-2]]

    def _fetch(self, name: str) -> Tensor | None:
        return (
            None if self.frozen is None or self.frozen._buffers.get(name) is None else offload.fetch(self.frozen, name)
        )

    @property
    def key(self) -> str:
        return f"{self.layer}.{self.parameter}"

    @property
    def kind(self) -> Any:
        if self.frozen is None:
            return None
        inputs = self.frozen.input_scaling if self.input_scale is None else "static"
        options: Any = {"power_of_two": self.frozen.power_of_two, "amax_limit": self.frozen.amax_limit}
        if layout := self.frozen._layout:
            options["four_bits"] = FourBits(layout.format, layout.group_size or None)
            options["reordered"] = self.frozen._order is not None
        return self.data.dtype, Recipe(self.frozen.scaling, inputs, **options)

    def one_by_one(self) -> Iterator[tuple[str, list[rows.Piece]]]:
        """Its matrices under the model's own names."""
        height = self.data.shape[-2]
        for index in range(self.data.shape[:-2].numel()):
            name = self.layer if self.part is None else f"{self.layer}.{index}.{self.part}"
            yield f"{name}.weight", [rows.Piece(self, range(index * height, (index + 1) * height))]


class _Matrix(NamedTuple):
    pieces: list[rows.Piece]
    scale: Any  # None for 4 bits
    inputs: scheme.Inputs


def export(model: Any, transforms: Sequence[Any]) -> tuple[dict[str, Tensor], Settings]:
    """The tensors under their stored names, and the `quantization_config`."""
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    wide = _wide_state(model)
    weights, forms = _weights(model, wide)
    if all(_is_like_gpt_oss(weight, forms) for weight in weights if weight.frozen):
        return _as_gpt_oss(model, renamings, weights, forms, reverted(model, transforms, wide))
    matrices, apart = _as_checkpoints_join_them(model, [x for x in transforms if not transposes(x)], weights, forms)

    own = dict(each for weight in weights if weight.key in apart and weight.frozen for each in weight.one_by_one())
    names = _stored_names(model, renamings, [*own, *(apart & wide.keys())])
    matrices |= {names[name]: _joined(pieces) for name, pieces in own.items()}  # type: ignore[misc]
    state = {names[key]: wide.pop(key) for key in apart & wide.keys()} | reverted(model, transforms, wide)

    kinds: dict[Any, dict[str, None]] = defaultdict(dict)
    places = {weight: index for index, weight in enumerate(weights)}
    for name, matrix in sorted(matrices.items(), key=lambda item: places[item[1].pieces[0].source]):
        sources = [piece.source for piece in matrix.pieces]
        layers = [*(each.layer for each in sources if each.part is None), name.removesuffix(".weight")]
        kinds[sources[0].kind] |= dict.fromkeys(layers)
    settings = describe({kind: list(layers) for kind, layers in kinds.items()}, _unquantized(model, renamings, state))
    for name, (pieces, scale, inputs) in matrices.items():
        if scale is None:  # Its codes are packed anew, and so leave the device one matrix at a time.
            packed = rows.four_bit_rows(pieces, _Weight.in_four_bits)
            stored = to_store(name, packed, inputs, settings, _heights(pieces, model.config))
            state |= {key: tensor.to("cpu", copy=True) for key, tensor in stored.items()}
            continue
        parts = [piece.of(piece.source.data) for piece in pieces]
        data = standalone(parts[0]) if len(parts) == 1 else torch.cat([part.cpu() for part in parts])
        state |= to_store(name, Quantized(data, scale), inputs, settings)
    return state, settings


def _heights(pieces: Sequence[rows.Piece], config: Any) -> list[int]:
    """Of the projections in a stored matrix, as loading will find them."""
    heights, source = [len(piece.rows) for piece in pieces], pieces[0].source
    if len(pieces) > 1:
        return heights
    return joined_parts(source.layer, heights[0], config) if heights[0] == source.data.shape[-2] else []


def _is_like_gpt_oss(weight: _Weight, forms: Mapping[str, Form]) -> bool:
    form, recipe = forms.get(weight.layer, Form()), weight.kind[1]
    is_mxfp4 = recipe == Recipe("group", None, four_bits=FourBits("e2m1", mxfp4.BLOCK))
    return is_mxfp4 and form.transposed and form.interleaved and weight.in_four_bits().k % mxfp4.BLOCK == 0


def _as_gpt_oss(
    model: Any,
    renamings: Sequence[Any],
    weights: Sequence[_Weight],
    forms: Mapping[str, Form],
    state: dict[str, Tensor],
) -> tuple[dict[str, Tensor], Settings]:
    """Servers read such experts only stacked, as that model's own checkpoints have them."""
    halves: dict[str, list[Quantized4]] = defaultdict(list)
    for weight in weights:
        if weight.frozen:
            halves[weight.key].append(weight.in_four_bits())
    settings = mxfp4.describe(_unquantized(model, renamings, state))
    for key, name in _stored_names(model, renamings, list(halves)).items():
        whole = four_bits.joined(halves[key], partial(forms[key.rpartition(".")[0]].join, axis=1))
        state |= {each: tensor.cpu() for each, tensor in mxfp4.to_store(name, whole).items()}
    return state, settings


def _wide_state(model: Any) -> dict[str, Tensor]:
    """All but the quantised weights, their scales, and what transformers ties on loading."""
    frozen = {name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Frozen)}
    state: dict[str, Tensor] = {}
    for key, tensor in model.state_dict().items():
        owner, _, member = key.rpartition(".")
        if (owner not in frozen or member == "bias") and key not in (model._keys_to_ignore_on_save or ()):
            state[key] = offload.fetch(model.get_submodule(owner), member).detach() if tensor.is_meta else tensor
    for tied, source in model.all_tied_weights_keys.items():
        if tied in state and source in state and _is_same(state[tied], state[source]):
            del state[tied]
    seen = set()
    for key, tensor in state.items():  # safetensors holds no tensor twice.
        if (address := (tensor.device, tensor.data_ptr())) in seen:
            state[key] = tensor.clone()
        seen.add(address)
    return state


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() == second.data_ptr() or torch.equal(first, second.to(first.device))


def _weights(model: Any, wide: Mapping[str, Tensor]) -> tuple[list[_Weight], dict[str, Form]]:
    """With those in 16 bits, since a checkpoint may join one of them with one in 8."""

    def narrow(layer: str, parameter: str, part: str | None, frozen: Frozen) -> _Weight:
        data, scale = (offload.fetch(frozen, name) for name in ("weight_data", "weight_scale"))
        static = None if frozen.input_scale is None else offload.fetch(frozen, "input_scale").cpu()
        return _Weight(layer, parameter, part, data, frozen, scale.cpu(), static)

    weights, forms = [], {}
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            weights.append(narrow(name, "weight", None, module))
        elif isinstance(module, Experts):
            form = forms[name] = module._form
            for part in form.parts:
                weights.append(narrow(name, part if part == "down_proj" else form.first, part, getattr(module, part)))
        elif linears.is_linear(module) or form_of(module) is not None:
            keys = [(each, f"{name}.{each}") for each in ("weight", "gate_up_proj", "up_proj", "down_proj")]
            weights += [_Weight(name, each, None, wide[key]) for each, key in keys if key in wide]
    return weights, forms


def _as_checkpoints_join_them(
    model: Any, transforms: Sequence[Any], weights: Sequence[_Weight], forms: Mapping[str, Form]
) -> tuple[dict[str, _Matrix], set[str]]:
    """The quantised matrices by their stored names, and the parameters that must be stored apart under their own names.

    That is so where matrices of unlike kinds would be joined, a block would be cut, or experts would stay stacked.
    """
    numbering = rows.Numbering(weights, [weight.data.shape for weight in weights])
    halves: dict[str, list[Tensor]] = defaultdict(list)
    for index, weight in enumerate(weights):
        halves[weight.key].append(numbering.stand_in(index))
    stand_ins = {key: forms.get(key.rpartition(".")[0], Form()).join(each, 1) for key, each in halves.items()}

    matrices, users, apart = {}, {}, set()
    for name, numbers in reverted(model, transforms, stand_ins).items():
        pieces = numbering.pieces(numbers)
        users[name] = {piece.source.key for piece in pieces}
        if any(piece.source.frozen for piece in pieces):
            if numbers.dim() == 2 and numbering.has_whole_rows(numbers) and (matrix := _joined(pieces)):
                matrices[name] = matrix
            else:
                apart |= users[name]
    apart |= {weight.key for weight in weights if weight.frozen}.difference(*users.values())
    while sharing := [keys for keys in users.values() if keys & apart and not keys <= apart]:
        apart = apart.union(*sharing)
    return {name: matrix for name, matrix in matrices.items() if not users[name] & apart}, apart


def _joined(pieces: list[rows.Piece]) -> _Matrix | None:
    sources = [piece.source for piece in pieces]
    kinds = {(each.kind, None if each.input_scale is None else each.input_scale.item()) for each in sources}
    if len(kinds) > 1:
        return None
    scaling, static = sources[0].frozen.scaling, sources[0].input_scale
    if sources[0].frozen._layout:
        orders = [piece.source.order_of(piece) for piece in pieces]
        if orders[0] is not None and not all(torch.equal(orders[0], each) for each in orders):
            return None
        if len(set(sources)) < len(sources) and _nvfp4_factors_differ(pieces):  # Each would not be one run of rows.
            return None
        return _Matrix(pieces, None, scheme.Inputs(scale=static, order=orders[0]))
    scales = [piece.scales(piece.source.scale, scaling, piece.source.data.shape[-2]) for piece in pieces]
    if scaling == "tensor" and len(set(sources)) == len(sources):  # A joined matrix has a scale for each part.
        scale = torch.cat([each[0] for each in scales])
        return _Matrix(pieces, scale, scheme.Inputs(scale=None if static is None else static.repeat(len(pieces))))
    grid = rows.shared(torch.cat(scales), scaling)
    if grid is None:
        return None
    inputs = scheme.Inputs(scale=None if static is None else static.clone())
    return _Matrix(pieces, grid.clone(memory_format=torch.contiguous_format), inputs)


def _nvfp4_factors_differ(pieces: Sequence[rows.Piece]) -> bool:
    if pieces[0].source.frozen._layout.group_size != 16:
        return False
    factor = rows.four_bit_rows(pieces, _Weight.in_four_bits).factor
    return factor is not None and len(factor.unique()) > 1


def _stored_names(model: Any, renamings: Sequence[Any], names: Sequence[str]) -> dict[str, str]:
    """Without joining or splitting. A name that would not lead back stays as it is."""
    naming, marks = Naming(model, renamings), {name: torch.tensor(index) for index, name in enumerate(names)}
    found = {names[int(mark)]: stored for stored, mark in reverted(model, renamings, marks).items()}
    return {name: found[name] if name in found and naming.renamed(found[name]) == name else name for name in names}


def _unquantized(model: Any, renamings: Sequence[Any], state: Mapping[str, Tensor]) -> list[str]:
    """Servers match these against the names in the file, and transformers against the model's own."""
    own = [
        key
        for key, tensor in model.named_parameters(remove_duplicate=False)
        if tensor.dim() > 1 and not isinstance(model.get_submodule(key.rpartition(".")[0]), Experts)
    ]
    stored = [key for key, tensor in state.items() if tensor.dim() > 1]
    keys = [*own, *_stored_names(model, renamings, own).values(), *stored]
    # Any other member is a table or the like, in a module whose children may be quantised.
    members = ("weight", "gate_up_proj", "up_proj", "down_proj")
    return list({name: None for name, _, member in (key.rpartition(".") for key in keys) if member in members})
