"""A call with functions under Dynamo, the tracer of `torch.compile`. Only such a call imports this.

Dynamo cannot follow attnkit's tracer, but it has to follow the user's functions: that is how it
finds what they capture, and guards on it. So it records them in a subgraph, on tensors with no
axes, and `_attend` marks the call there. When the next stage of the compiler runs the subgraph, it
gets `_run_subgraph`, which makes functions of the nodes again and takes the ordinary route.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.decorators import DynamoConfigPatchProxy
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as allowing
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.overrides import TorchFunctionMode

from attnkit.errors import InputError
from attnkit.functions import trace
from attnkit.functions.terms import Unsupported
from attnkit.ops import block_masks, route
from attnkit.ops.checked import Values
from attnkit.ops.checks import check_tensor
from attnkit.ops.functions import with_functions
from attnkit.ops.op import Op
from attnkit.ops.weights import weights_of

_RUNS = {run.__name__: run for run in (route.call, weights_of)}
# A float that Dynamo first meets in a subgraph, and makes a symbol of, fails at its next use
# outside that subgraph. An operator's floats end as constants anyway.
_CONSTANT_FLOATS = DynamoConfigPatchProxy(torch._dynamo.config.patch(specialize_float=True))
_OF_A_BLOCK_MASK = (
    *("seq_lengths", "BLOCK_SIZE", "kv_num_blocks", "kv_indices"),
    *("full_kv_num_blocks", "full_kv_indices"),
)


def call(op: Op, arguments: Values, score_mod: Any, run: str) -> Any:
    """`call_with_functions`. A subgraph can hold the name of a function, but not the function."""
    place, q = op.places["mask"], check_tensor("q", arguments[0])
    mask, blocks, others = arguments[place], None, arguments
    if isinstance(mask, Tensor):
        mask = None
    else:
        others = (*arguments[:place], None, *arguments[place + 1 :])
    if block_masks.is_block_mask(mask):
        mask, blocks = mask.mask_mod, [getattr(mask, name) for name in _OF_A_BLOCK_MASK]
    packed = op.pack(op.usual(others))
    learns = q.requires_grad or check_tensor("k", arguments[1]).requires_grad

    def subgraph(traced: bool = True) -> Any:
        if not traced:
            return _RUNS[run](op, with_functions(op, arguments, score_mod))
        allowing(lambda: torch._C._push_on_torch_function_stack(_MarkingLookups()))
        with _CONSTANT_FLOATS:
            visible = None if mask is None else mask(*_pair(q, "mask", False))
            score = None if score_mod is None else score_mod(*_pair(q, "score_mod", learns))
        allowing(lambda: torch._C._pop_torch_function_stack())
        return _attend((run, op.name), packed, blocks, {"mask": visible, "score_mod": score})

    return dynamo_bypassing_wrapper(_wrapper, subgraph)


class _MarkingLookups(TorchFunctionMode):
    """torch would read the value of an index with no axes, and a traced one has none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__getitem__", "getitem"):  # The second is under export.
            return _lookup(*args)
        return func(*args, **(kwargs or {}))


# Dynamo runs these three only for their results' shapes, and puts each in the subgraph as one node.


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _pair(q: Tensor, function: str, learns: bool) -> tuple[Tensor, ...]:
    """The arguments of the mask function or of `score_mod`.

    Unless the score needs a gradient, Dynamo drops the backward pass of an `autograd.Function`.
    """
    indices = tuple(q.new_zeros((), dtype=torch.int64) for _ in "bhij")
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    score = q.new_zeros((), dtype=dtype, requires_grad=learns).clone()
    return indices if function == "mask" else (score, *indices)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _lookup(tensor: Tensor, index: Any) -> Tensor:
    parts = index if isinstance(index, tuple) else (index,)
    return tensor[tuple(0 if isinstance(x, Tensor) and not x.dim() else x for x in parts)]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _attend(
    names: tuple[str, str], packed: list[Any], blocks: Any, returned: dict[str, Any]
) -> Any:
    op, score = Op.by_name[names[1]], returned["score_mod"]
    results = _RUNS[names[0]](op, op.unpack(tuple(packed)))
    if not (isinstance(score, Tensor) and score.requires_grad) or op.writes:
        return results
    # A captured tensor may be all that needs a gradient.
    return torch.utils._pytree.tree_map(lambda x: x + score.sum().to(x.dtype), results)


def _wrapper(subgraph: Callable[..., Any]) -> Callable[..., Any]:
    """Runs the call. If the user's functions broke the graph, Dynamo passes plain Python here."""
    if isinstance(subgraph, fx.GraphModule):
        return partial(_run_subgraph, subgraph)
    return partial(subgraph, traced=False)


def _run_subgraph(subgraph: fx.GraphModule, *inputs: Any) -> Any:
    graph, replay = subgraph.graph, _Replay(subgraph, inputs)
    (attend,) = graph.find_nodes(op="call_function", target=_attend)
    pairs: list[Any] = graph.find_nodes(op="call_function", target=_pair)
    returned: Any = attend.args[3]
    functions = {x.args[1]: partial(replay.function, x, returned[x.args[1]]) for x in pairs}
    (run, name), packed, blocks = fx.map_arg(attend.args[:3], replay.value)
    op, mask = Op.by_name[name], functions.get("mask")
    arguments = list(op.unpack(tuple(packed)))
    if blocks is not None:
        lists = dict(zip(_OF_A_BLOCK_MASK, blocks, strict=True))
        arguments[op.places["mask"]] = SimpleNamespace(mask_mod=mask, **lists)
    elif mask is not None:
        arguments[op.places["mask"]] = mask
    traced = with_functions(op, tuple(arguments), functions.get("score_mod"))
    replay.env[attend] = _RUNS[run](op, traced)
    # Dynamo may list every node as a result, in case a side effect let it out. Nothing reads those.
    return fx.map_arg(
        graph.output_node().args[0], lambda x: None if x in replay.of_pair else replay.value(x)
    )


class _Replay(fx.Interpreter):
    """Runs each function's nodes in their order, so that the tracer meets what it does eagerly."""

    def __init__(self, subgraph: fx.GraphModule, inputs: tuple[Any, ...]) -> None:
        super().__init__(subgraph, garbage_collect_values=False)
        self.env = dict(zip(subgraph.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self.of_pair: set[fx.Node] = set()
        """The nodes whose values are the tracer's."""

    def value(self, node: fx.Node) -> Any:
        if node not in self.env:
            fx.map_arg((node.args, node.kwargs), self.value)
            self.env[node] = self.run_node(node)
        return self.env[node]

    def function(self, pair: fx.Node, returned: Any, *arguments: Any) -> Any:
        """The function whose nodes follow `pair`."""
        self.env[pair] = arguments
        self.of_pair.add(pair)
        node = pair
        # An error must not leave the mode as a `no_grad` in the function has set it.
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            while (node := node.next).target not in (_pair, _attend):
                try:
                    self._step(node, arguments[-1])
                except (Unsupported, TypeError) as error:
                    problem = f"a mask or score function {error}\n{node.stack_trace}"
                    raise InputError(problem) from None
        return fx.map_arg(returned, self.value)

    def _step(self, node: fx.Node, key: Any) -> None:
        if not self.of_pair.isdisjoint(node.all_input_nodes):
            self.of_pair.add(node)
            if isinstance(node.target, torch._ops.HigherOrderOperator):
                raise Unsupported(f"calls {node.target.name()}, as an autograd.Function does")
        if node.target is not _lookup:
            self.value(node)
            return
        lookup: Any = fx.map_arg(node.args, self.value)
        tensor, index = lookup
        parts = [*index] if isinstance(index, tuple) else [index]
        for place, part in enumerate(parts):
            if isinstance(part, Tensor) and not part.dim():
                # The compiler cannot read this value, so the kernel loads it when it runs.
                parts[place] = trace.constant(key, 0) + part  # type: ignore[operator]
                self.of_pair.add(node)
        self.env[node] = tensor[tuple(parts) if isinstance(index, tuple) else parts[0]]
