"""The graph pass that folds activations, residuals and norms into hotgemm's products.

It sees Inductor's functional graph of the stretch between two attentions, in which vLLM's norms are still single nodes:

    o_proj -> add, norm -> gate_up -> silu * up -> down -> add, norm -> qkv
    o_proj + residual   -> norm, gate_up, swiglu -> down + residual  -> norm, qkv
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, get_args

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._inductor.pattern_matcher import fwd_only
from torch.fx import Graph, Node, map_arg
from vllm import ir
from vllm.compilation.passes.inductor_pass import InductorPass, enable_fake_mode, get_pass_context
from vllm.config import CompilationMode

from ... import _activations
from ..._ops import capi
from ..._ops.binding import OPERATORS
from . import autotune, runner  # noqa: F401 (runner defines hotgemm_vllm::route)

_KEY = "post_grad_custom_post_pass"
_LINEAR = (OPERATORS.linear.default, OPERATORS.quantized_linear.default)
_PRODUCTS = (*_LINEAR, OPERATORS.experts.default)
_OURS = (*_PRODUCTS, torch.ops.hotgemm_vllm.route.default)
_NORM, _ADD_NORM = ir.ops.rms_norm.torch_op, ir.ops.fused_add_rms_norm.torch_op
_RESHAPES = (torch.ops.aten.reshape.default, torch.ops.aten.view.default)
_LONGEST_ACTIVATION = 24  # nodes


class FusionPass(InductorPass):  # type: ignore[misc]
    def __init__(self, before: Any = None) -> None:
        self.before = before  # vLLM has room for one pass, and the user may have one

    def __call__(self, graph: Graph) -> None:
        if self.before is not None:
            self.before(graph)
        for node in _calls(graph, _LINEAR):
            _fold_reshape(node)
            _fold_activation(node)
        for node in _calls(graph, (torch.ops.aten.add.Tensor, _ADD_NORM)):
            (_fold_add_norm if node.target is _ADD_NORM else _fold_add)(node)
        for node in _calls(graph, (_NORM,)):
            _fold_norm(node)
        for node in _calls(graph, _PRODUCTS):
            _share_with_vllm(node)
        graph.lint()

    def uuid(self) -> str:
        """Inductor has a cache of its own, whose key knows this pass only by this."""
        source, version = inspect.getsource(sys.modules[__name__]), capi.build_info()["version"]
        return str(self.hash_source(source, version, self.before.uuid() if self.before else ""))


def install(compilation_config: Any) -> None:
    settings = compilation_config.inductor_compile_config
    if compilation_config.mode == CompilationMode.VLLM_COMPILE and not isinstance(settings.get(_KEY), FusionPass):
        settings[_KEY] = FusionPass(settings.get(_KEY))


def _calls(graph: Graph, targets: Iterable[Any]) -> list[Node]:
    return [node for node in graph.nodes if node.target in targets]


def _arguments(node: Node) -> dict[str, Any]:
    return autotune.bind(node.target, node.args, node.kwargs)


def _change(node: Node, **changes: Any) -> None:
    node.args, node.kwargs = tuple((_arguments(node) | changes).values()), {}
    node.meta.pop("eager_input_vals", None)  # the strides that Inductor would force on the old arguments


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _reshaped_tokens(node: Node) -> Node | None:
    """The node's only user, if that is a reshape which keeps each token's row whole."""
    if len(node.users) != 1:
        return None
    (user,) = node.users
    return user if user.target in _RESHAPES and _kind(user.meta["val"], -1) == _kind(node.meta["val"], -1) else None


def _fold_reshape(product: Node) -> None:
    """vLLM flattens the tokens of `[1, T, K]` around a product, which would hide its neighbours."""
    if (result := _reshaped_tokens(product)) is None:
        return
    x = _arguments(product)["x"]
    wanted = x.meta["val"].new_empty((*result.meta["val"].shape[:-1], k := x.meta["val"].shape[-1]))
    if not isinstance(k, int):
        return
    source = x
    while source.target in _RESHAPES and _kind(source.meta["val"]) != _kind(wanted):
        source = source.args[0]
    if _kind(source.meta["val"]) != _kind(wanted):
        with product.graph.inserting_before(result):
            sizes: Any = result.args[1]
            source = product.graph.call_function(_RESHAPES[0], (x, [*sizes[:-1], k]))
        source.meta["val"] = wanted
    result.prepend(product)
    _change(product, x=source)
    _take_place(product, result)
    while x.target in _RESHAPES and not x.users:
        x, unused = x.args[0], x
        product.graph.erase_node(unused)


def _take_place(product: Node, result: Node) -> None:
    product.meta["val"] = result.meta["val"]
    product.meta.pop("tensor_meta", None)
    _replace(result, product)


def _fold_activation(product: Node) -> None:
    if any(user.target in (*_OURS, _NORM, _ADD_NORM, "output") for user in product.users):
        return
    if _arguments(product)["activation"] or not isinstance(rows := product.meta["val"].shape[-1], int) or rows % 2:
        return
    patterns = _patterns(product.meta["val"].dtype, product.meta["val"].dim(), rows)
    followers = sorted(_reached([product], lambda node: node.users, _LONGEST_ACTIVATION) - {product})
    # The longest match first, since relu2 begins as relu.
    for result in reversed(followers):
        for name, pattern in patterns:
            matched: dict[Node, Node] = {}
            if not _matches(pattern, result, product, matched):
                continue
            inner = set(matched.values()) - {result}
            if all(user is result or user in inner for node in inner for user in node.users):
                _change(product, activation=_activations.encode(name)[0])
                _take_place(product, result)
                for node in sorted(inner - {product}, reverse=True):
                    node.graph.erase_node(node)
                return


@functools.cache
@enable_fake_mode  # type: ignore[untyped-decorator]
def _patterns(dtype: torch.dtype, dimensions: int, rows: int) -> list[tuple[_activations.Name, Node]]:
    """The last node of each activation, as this version of Inductor decomposes it."""
    example = torch.empty(*[2] * (dimensions - 1), rows, dtype=dtype)
    return [
        (name, fwd_only(spelling, [example]).graph.output_node().all_input_nodes[0])
        for name in get_args(_activations.Name)
        for spelling in _activations.spellings(name)
    ]


def _matches(pattern: Any, found: Any, product: Node, matched: dict[Node, Node]) -> bool:
    if not (isinstance(pattern, Node) and isinstance(found, Node)):
        return bool(pattern == found)
    if pattern.op == "placeholder":
        return matched.setdefault(pattern, product) is found
    return (
        (pattern.target, len(pattern.args), pattern.kwargs) == (found.target, len(found.args), found.kwargs)
        and matched.setdefault(pattern, found) is found
        and all(_matches(*pair, product, matched) for pair in zip(pattern.args, found.args, strict=True))
    )


def _fold_add(add: Node) -> None:
    if not add.kwargs and (total := _add_to_product(add, *add.args)):
        _replace(add, total)


def _fold_add_norm(add_norm: Node) -> None:
    x, residual, *rest = _arguments(add_norm).values()
    results = list(add_norm.users)
    if any(each.target is not operator.getitem for each in results):
        return
    if total := _add_to_product(add_norm, x, residual):
        with add_norm.graph.inserting_before(add_norm):
            norm = add_norm.graph.call_function(_NORM, (total, *rest))
        norm.meta["val"] = add_norm.meta["val"][0]
        for result in results:
            _replace(result, total if result.args[1] else norm)
        add_norm.graph.erase_node(add_norm)


def _add_to_product(place: Node, first: Any, second: Any) -> Node | None:
    """The product that now gives the sum, if either addend was one."""
    if not (isinstance(first, Node) and isinstance(second, Node)) or first is second:
        return None
    if _kind(first.meta["val"]) != _kind(second.meta["val"]):
        return None
    return next((one for one, other in ((first, second), (second, first)) if _absorb(one, other, place)), None)


def _kind(value: Any, first: int = 0) -> Any:
    """The dtype, and the sizes from `first` on. They are text, since comparing symbolic ones would add a guard."""
    return (value.dtype, str(value.shape[first:])) if isinstance(value, Tensor) else None


def _absorb(product: Node, addend: Node, place: Node) -> bool:
    """A product that has a residual passes the addend on to it, as a shared expert does to the routed ones."""
    if len(product.users) > 1:
        return False
    if product.target not in _PRODUCTS:
        return product.target in _RESHAPES and _absorb_flattened(product, addend, place)
    arguments = _arguments(product)
    if arguments["residual"] is None:
        _change(product, residual=addend)
    elif list(arguments.values()).count(arguments["residual"]) > 1 or not _absorb(arguments["residual"], addend, place):
        return False
    place.prepend(product)  # where the addend exists
    return True


def _absorb_flattened(reshape: Node, addend: Node, place: Node) -> bool:
    """transformers' mixtures work on `[T, H]`, and give the result its batch back before the residual is added."""
    (product, *_), graph = reshape.all_input_nodes, place.graph
    value = product.meta["val"]
    if _reshaped_tokens(product) is not reshape or value.dim() != 2 or not isinstance(value.shape[1], int):
        return False
    with graph.inserting_before(place):
        flat = graph.call_function(_RESHAPES[0], (addend, [-1, value.shape[1]]))
    flat.meta["val"] = value.new_empty(value.shape)
    if not _absorb(product, flat, place):
        graph.erase_node(flat)
        return False
    place.prepend(reshape)
    return True


def _fold_norm(norm: Node) -> None:
    x, gain, eps, variance_size = _arguments(norm).values()
    normed = _reshaped_tokens(norm) or norm

    def takes_it(user: Node) -> bool:
        if user.target not in _PRODUCTS:
            return False
        arguments = _arguments(user)
        return arguments["x"] is normed and list(arguments.values()).count(normed) == 1 and arguments["gain"] is None

    if gain is None or variance_size is not None or not all(map(takes_it, normed.users)):
        return
    if gain.meta["val"].dim() == 1 and gain.meta["val"].dtype in (x.meta["val"].dtype, torch.float32):
        for user in list(normed.users):
            _change(user, gain=gain, eps=eps)
        if normed is not norm:
            normed.target = _RESHAPES[0]  # x may have strides that allow no view
        _replace(norm, x)
        counters["hotgemm"]["folded_norms"] += 1


def _share_with_vllm(product: Node) -> None:
    values = {name: map_arg(given, lambda node: node.meta["val"]) for name, given in _arguments(product).items()}
    if key := autotune.key_for_graph(product.target, values, get_pass_context().compile_range.end):
        product.target, product.args = autotune.EITHER[product.target], (key, *product.args)
        _change(product)


def _reached(starts: list[Node], neighbours: Callable[[Node], Iterable[Node]], most: float = torch.inf) -> set[Node]:
    """Breadth first, until there are `most`."""
    queue, seen = list(starts), set(starts)
    for node in queue:
        if len(seen) < most:
            fresh = [each for each in neighbours(node) if each not in seen]
            queue += fresh
            seen.update(fresh)
    return seen
