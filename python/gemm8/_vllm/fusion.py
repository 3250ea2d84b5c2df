"""Moves the norms, activations and sums around gemm8's products into them.

It works on the graph that vLLM has traced from the whole model, so it knows no architecture. A value is absorbed only
if nothing else reads it. That alone keeps fusion from crossing an adapter, an all-reduce or a tap of the hidden states.
"""

import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from gemm8._vllm.products import LINEAR, MLP

Node = Any  # of an FX graph, whose arguments may be anything

_PRODUCTS = (LINEAR, MLP)
_GATED = {"silu": "swiglu", "gelu_tanh": "geglu", "gelu": "geglu_erf"}
# What may lie between the nodes that become one. Anything else might write a tensor that they read.
_PURE_FUNCTIONS = (*_PRODUCTS, operator.getitem, operator.add, operator.mul, F.silu, F.gelu, F.relu)
_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
_PURE_METHODS = ("t", "size", "float", "view", "contiguous")


def fuse(module: GraphModule, *, residual_stream: bool) -> Counter[str]:
    """Returns what the products then hold.

    Without `residual_stream` it leaves norms and sums as they are, for vLLM's own passes over all-reduces.
    """
    rules = [_absorb_flattening, _absorb_activation, _join_products]
    if residual_stream:
        rules += [_split_sum_from_norm, _absorb_sum, _absorb_norm]
    for rule in rules:
        for node in module.graph.nodes:  # FX skips the nodes that a rule erases.
            rule(node)
    module.recompile()

    products = [_arguments(node) for node in module.graph.nodes if _calls(node, *_PRODUCTS)]
    parts = {"activations": "activation", "MLPs": "down", "residuals": "residual", "norms": "eps"}
    return Counter({part: sum(each.get(name) is not None for each in products) for part, name in parts.items()})


def _absorb_flattening(node: Node) -> None:
    """Around transformers' own models, vLLM gives each product a matrix, and then views the result as a batch again."""
    if not (_calls(node, LINEAR) and _is_view(flat := node.args[0])):
        return
    batch, matrix = flat.args[0], _value(node)
    if matrix.dim() != 2 or not statically_known_true(_value(batch).shape[-1] == _value(flat).shape[-1]):
        return
    viewed_again = all(map(_is_view, node.users))
    if not (viewed_again or _calls(batch, LINEAR)):  # A view that this added would stand in the way of other rules.
        return
    node.update_arg(0, batch)
    node.meta = node.meta | {"example_value": matrix.new_empty((*_value(batch).shape[:-1], matrix.shape[1]))}
    for user in list(node.users):
        if not _is_view(user):  # a shard's all-reduce
            with node.graph.inserting_after(node):
                rows = node.graph.call_method("view", (node, -1, matrix.shape[1]))
            rows.meta = node.meta | {"example_value": matrix}
            user.replace_input_with(node, rows)
        elif _alike(user, node):
            user.replace_all_uses_with(node)
            node.graph.erase_node(user)
    if not flat.users:
        node.graph.erase_node(flat)


def _absorb_activation(node: Node) -> None:
    """`act(y)`, or `act(y[..., :half]) * y[..., half:]`, of a product `y`."""
    if _calls(node, operator.mul) and _are_nodes(node.args):
        activated, up = node.args
        gate, name = _activation_of(activated)
        if gate is None or not _are_halves(gate, up) or not _feed_only_one([gate, activated, up]):
            return
        product, name, parts = gate.args[0], _GATED.get(str(name)), [gate, activated, up]
    else:
        (product, name), parts = _activation_of(node), []
    if name is None or not _calls(product, LINEAR) or not set(product.users) <= {*parts, node}:
        return
    arguments = _arguments(product)
    if arguments["activation"] or arguments["residual"] is not None:
        return
    _replace([product, *parts, node], LINEAR, arguments | {"activation": name})


def _join_products(node: Node) -> None:
    if not (_calls(node, LINEAR) and _calls(first := node.args[0], LINEAR) and _feed_only_one([first])):
        return
    up, down = _arguments(first), _arguments(node)
    if not up["activation"] or down["activation"] or down["eps"] is not None or up["residual"] is not None:
        return
    names = {"down": "weight", "down_scale": "scale", "down_bias": "bias", "hidden_scale": "input_scale"}
    names |= {"residual": "residual", "is_partial": "is_partial", "down_zeros": "zeros"}
    _replace([first, node], MLP, up | {ours: down[its] for ours, its in names.items()})


def _split_sum_from_norm(node: Node) -> None:
    """vLLM's add-and-norm becomes a sum and a norm, if a product can take either."""
    if not _is_norm(node, "fused_add_rms_norm") or not all(_calls(user, operator.getitem) for user in node.users):
        return
    x, residual, *settings = node.args
    if not _alike(x, residual):
        return
    outputs = [[user for user in node.users if user.args[1] == index] for index in (0, 1)]
    feeds_product = len(outputs[0]) == 1 and _product_after(outputs[0][0], x, settings[0]) is not None
    if not (feeds_product or _takes_residual(x) or _takes_residual(residual)):
        return
    with node.graph.inserting_before(node):
        total = node.graph.call_function(operator.add, (x, residual))
        normed = node.graph.call_function(torch.ops.vllm_ir.rms_norm.default, (total, *settings))
    for new, users, value in zip((normed, total), outputs, _value(node), strict=True):
        new.meta = node.meta | {"example_value": value}
        for user in users:
            user.replace_all_uses_with(new)
            node.graph.erase_node(user)
    node.graph.erase_node(node)


def _absorb_sum(node: Node) -> None:
    if not (_calls(node, operator.add) and _are_nodes(node.args) and _alike(*node.args)):
        return
    for product, other in (node.args, node.args[::-1]):
        if product is not other and _takes_residual(product):
            _replace([product, node], product.target, _arguments(product) | {"residual": other})
            return


def _absorb_norm(node: Node) -> None:
    if not _is_norm(node, "rms_norm"):
        return
    x, weight, eps = node.args[:3]
    product = _product_after(node, x, weight)
    if product is None:
        return
    _replace([node, product], product.target, _arguments(product) | {"x": x, "norm_weight": weight, "eps": eps})


def _takes_residual(node: Node) -> bool:
    return _calls(node, *_PRODUCTS) and _feed_only_one([node]) and _arguments(node)["residual"] is None


def _product_after(normed: Node, x: Node, norm_weight: Node) -> Node:
    """The product that can take this norm. One with a wider weight is Gemma's, whose `1 + w` Inductor fuses better."""
    if not _feed_only_one([normed]):
        return None
    if norm_weight is not None:
        weight, tokens = _value(norm_weight), _value(x)
        if weight.dtype != tokens.dtype or weight.shape != tokens.shape[-1:]:
            return None
    (user,) = normed.users
    if _calls(user, *_PRODUCTS) and user.args[0] is normed and user.args.count(normed) == 1:
        return user if _arguments(user)["eps"] is None else None
    return None


def _is_view(node: Node) -> bool:
    """Of the same values in another shape."""
    is_call = node.op == "call_method" and node.target in ("view", "reshape")
    return is_call and _value(node).dtype == _value(node.args[0]).dtype


def _is_norm(node: Node, name: str) -> bool:
    """Whether this is that operator of vLLM's, over the whole of each row."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or schema.name != f"vllm_ir::{name}" or node.kwargs:
        return False
    names = [argument.name for argument in schema.arguments]
    rest = node.args[names.index("epsilon") :]
    return isinstance(rest[0], float) and all(each is None for each in rest[1:])


def _activation_of(node: Node) -> tuple[Any, str | None]:
    """Its input and gemm8's name for it."""
    if _calls(node, F.silu, F.relu, F.gelu) and len(node.args) == 1 and not node.kwargs.get("inplace"):
        return node.args[0], "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else node.target.__name__
    return None, None


def _are_halves(first: Node, second: Node) -> bool:
    if not (_calls(first, operator.getitem) and _calls(second, operator.getitem) and first.args[0] is second.args[0]):
        return False
    if not _calls(first.args[0], LINEAR):
        return False
    half, odd = divmod(_value(first.args[0]).shape[-1], 2)
    return not odd and (first.args[1], second.args[1]) == ((..., slice(None, half)), (..., slice(half, None)))


def _replace(nodes: list[Node], product: Any, arguments: dict[str, Any]) -> None:
    """Puts one product in the place of the last of `nodes`, unless something since the first may have had an effect."""
    first, last = nodes[0], nodes[-1]
    between = first.next
    while between is not last:
        if not _is_pure(between):
            return
        between = between.next
    graph: Graph = last.graph
    with graph.inserting_before(last):
        fused = graph.call_function(product, tuple(arguments[each.name] for each in product._schema.arguments))
    fused.meta = dict(last.meta)
    last.replace_all_uses_with(fused)
    for node in reversed(nodes):
        graph.erase_node(node)


def _is_pure(node: Node) -> bool:
    if node.op == "call_method":
        return node.target in _PURE_METHODS
    if node.op in ("placeholder", "get_attr") or _is_norm(node, "rms_norm"):
        return True
    return _calls(node, *_PURE_FUNCTIONS, _DATA) and not node.kwargs.get("inplace")


def _calls(node: Node, *functions: Any) -> bool:
    return isinstance(node, torch.fx.Node) and node.op == "call_function" and node.target in functions


def _are_nodes(values: Iterable[Any]) -> bool:
    return all(isinstance(value, torch.fx.Node) for value in values)


def _feed_only_one(nodes: Iterable[Node]) -> bool:
    return all(len(node.users) == 1 for node in nodes)


def _arguments(product: Node) -> dict[str, Any]:
    return {each.name: value for each, value in zip(product.target._schema.arguments, product.args, strict=True)}


def _value(node: Node) -> Any:
    """The tracer's stand-in for the node's result."""
    return node.meta["example_value"]


def _alike(first: Node, second: Node) -> bool:
    """Whether these are tensors of one type and shape. Asking adds no guard on the number of tokens."""
    a, b = _value(first), _value(second)
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return False
    return a.dtype == b.dtype and a.dim() == b.dim() and statically_known_true(sym_eq(tuple(a.shape), tuple(b.shape)))
