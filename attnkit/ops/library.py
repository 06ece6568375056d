"""Dense and packed attention as one op, and its `torch.library` operators.

An operator takes the call's own arguments, and checks them and chooses a backend when it runs. So
one graph serves every length, every stride and every policy.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from attnkit.dispatch import faults, layers
from attnkit.dispatch.calls import ForwardCall, output_dtype
from attnkit.dispatch.problem import Problem
from attnkit.functions.program import Program
from attnkit.ops import batching, flops, growing, request, route, sharding
from attnkit.ops.autograd import Attention, Derivative
from attnkit.ops.checked import Checked, Values, alignment
from attnkit.ops.checks import needs_gradient
from attnkit.ops.derivatives import add_derivative, roles
from attnkit.ops.functions import with_functions
from attnkit.ops.numbers import draw_seed, seed_tensor
from attnkit.ops.op import Op
from attnkit.ops.operators import at_this_level, below_autograd, define, is_tracked, refuse_tracked
from attnkit.ops.request import (
    CAPTURED,
    COUNT,
    DEFAULTS,
    DIFFERENTIABLE,
    PLACES,
    PROGRAM,
    SEED,
    changed,
    differentiable,
    is_asked,
    sizes_of,
    tensor_named,
)
from attnkit.ops.step import Step, keep_policies, policies_of, sinks_gradient, tensor_count

_LAYOUT = PLACES["layout"]


class DenseOp(Op):
    def check(self, values: Values) -> Checked:
        checked = request.check_arguments(self, values)
        request.settle(checked)
        return checked

    def problem(self, checked: Checked) -> Problem:
        (q, k, v), layout, fields = checked.values[:3], checked.given["layout"], checked.fields
        _, heads, rows, dim = sizes_of(q, layout)
        _, kv_heads, keys, value_dim = sizes_of(v, layout)
        if layout == "packed":
            rows, keys = fields["max_seqlen_q"], fields["max_seqlen_k"]
        sizes = checked.batch, heads, kv_heads, rows, keys, dim, value_dim, 0
        return checked.problem("forward", q.dtype, sizes, alignment(q, k, v))

    def flatten(self, named: dict[str, Any]) -> Values:
        return with_functions(self, super().flatten(named), named.get("score_mod"))

    def new_runner(self, values: Values, hashable: Values) -> Step:
        return growing.step_for(hashable, lambda: self.runner(self.check(values)))

    def runner(self, checked: Checked) -> Step:
        return Step(self, checked, Attention.apply)  # type: ignore[attr-defined]

    def through_operator(self, arguments: Values) -> Any:
        q, layout = arguments[0], arguments[_LAYOUT]
        request.check_ranks(*arguments[:3], layout)  # type: ignore[call-arg]
        if sharding.holds_shards(arguments):
            return sharding.run_on_shards(partial(route.call, self), arguments)
        share = arguments[PLACES["dropout_p"]]
        drops = not (isinstance(share, (int, float, torch.SymFloat)) and _holds(share == 0))
        if arguments[SEED] is None and drops:
            arguments = changed(arguments, dropout_seed=draw_seed(q.device), drawn_seed=True)
        elif isinstance(arguments[SEED], Tensor):
            # The caller may advance the seed before the backward pass.
            arguments = changed(arguments, dropout_seed=arguments[SEED].clone())
        # This only decides the output's strides, so it is safe to take from a tracer's example.
        token_major = layout != "bhld" or _holds(q.stride(1) < q.stride(2))
        arguments = changed(arguments, token_major=token_major)
        flops.teach_counters()
        out, lse = torch.ops.attnkit.attention.default(*self.pack(arguments))
        return (out, lse) if arguments[PLACES["return_lse"]] else out

    def pack(self, arguments: Values) -> list[Any]:
        packed = super().pack(arguments)
        if packed[SEED] is not None and not isinstance(packed[SEED], Tensor):
            seed = request.check_seed_number(packed[SEED])
            packed[SEED] = seed_tensor(packed[0].device, seed)
        return packed

    def backward(self, arguments: Values, *pull: Tensor | None, has_all_keys: bool = True) -> Any:
        """From `out, lse, d_out, d_lse`, the gradients of q, k, v, the mask, the sinks and then
        each captured tensor. One that is not asked for is empty.
        """
        flops.teach_counters()
        operator = torch.ops.attnkit.attention_backward.default
        return _split(arguments, operator(*self.pack(arguments), has_all_keys, *pull))

    def derivative(self, arguments: Values, steps: str, vectors: list[Tensor]) -> Any:
        """See `attnkit.ops.derivatives`."""
        return torch.ops.attnkit.attention_derivative.default(*self.pack(arguments), steps, vectors)


DENSE = DenseOp("attention", request.NAMES, ForwardCall, dict.fromkeys("qkv"))
_PACKED = len(DENSE.schema().split(","))


def check_named(**named: Any) -> Checked:
    """Checks a dense call for code in plain PyTorch, which a tracer may be watching."""
    arguments = DENSE.usual(DENSE.flatten({**DEFAULTS, **named}))
    return request.check_arguments(DENSE, arguments, traced=True)


def _holds(condition: Any) -> bool:
    """Whether the condition is known to be true. A symbolic one that is undecided gives False.

    Only a tracer makes symbols, and it has already imported the slow module that decides them.
    """
    if isinstance(condition, bool) and not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def _new_results(arguments: Values, with_lse: bool) -> tuple[Tensor, Tensor]:
    q, v, layout = arguments[0], arguments[2], arguments[_LAYOUT]
    swapped = layout == "bhld" and arguments[PLACES["token_major"]]
    shape, dtype = (*q.shape[:-1], v.shape[-1]), output_dtype(q)
    order = (0, 2, 1, 3) if swapped else tuple(range(q.dim()))
    out = torch.empty_permuted(shape, order, dtype=dtype, device=q.device)
    if not with_lse:
        return out, q.new_empty(0, dtype=torch.float32)
    rows = sizes_of(q, layout)[layout == "packed" : 3]
    return out, q.new_empty(rows, dtype=torch.promote_types(dtype, torch.float32))


def _gives_lse(arguments: Values) -> bool:
    return bool(arguments[PLACES["return_lse"]] or arguments[PLACES["grad"]])


def _forward(*packed: Any) -> tuple[Tensor, Tensor]:
    step, values = route.find(DENSE, DENSE.unpack(packed))
    faults.raise_noted(packed[0].device)
    out, lse = step.forward(values)
    if lse is None or not _gives_lse(packed):
        return out, out.new_empty(0, dtype=torch.float32)
    if step.trains:
        keep_policies(lse, step.scope)
    return out, lse


def _forward_shapes(*packed: Any) -> tuple[Tensor, Tensor]:
    if type(packed[0]) is Tensor:
        # A meta tensor. Unlike a tracer's example, it will never be followed by a real call.
        with torch.no_grad():
            DENSE.check(DENSE.unpack(packed))
    return _new_results(packed, _gives_lse(packed))


def _gradient_sources(arguments: Values) -> list[Tensor | None]:
    names = [*DIFFERENTIABLE, *range(len(arguments[CAPTURED] or ()))]
    return [tensor_named(arguments, name) if is_asked(arguments, name) else None for name in names]


def _joined(gradients: list[Tensor], lse: Tensor) -> Values:
    """The operator's results: five, then the captured tensors' as one. `is_grads_batched` takes
    no operator that returns a list.
    """
    flat = [gradient.reshape(-1).to(lse.dtype) for gradient in gradients[5:]]
    return *gradients[:5], torch.cat(flat) if flat else lse.new_empty(0)


def _split(arguments: Values, results: Values) -> list[Tensor]:
    """Undoes `_joined`."""
    gradients, start = list(results[:5]), 0
    for source in _gradient_sources(arguments)[5:]:
        count = 0 if source is None else source.numel()
        part, start = results[5].narrow(0, start, count), start + count
        gradients.append(part if source is None else part.view(source.shape).to(source.dtype))
    return gradients


def _backward(*packed: Any) -> Values:
    arguments, (has_all_keys, *pull) = DENSE.unpack(packed[:_PACKED]), packed[_PACKED:]
    with layers.within(policies_of(pull[1])):
        step, _ = route.find(DENSE, arguments)
    gradients = step.backward((*arguments, has_all_keys, *pull, None), resolved=True)
    sources = _gradient_sources(arguments)
    sinks = sources[4]
    d_sinks = None if sinks is None else sinks_gradient(sinks, *pull, arguments[_LAYOUT])  # type: ignore[call-arg]
    pairs: Any = zip(sources, (*gradients[:4], d_sinks, *gradients[4:]), strict=True)
    found = [pull[0].new_empty(0) if x is None else _stored_like(x, own) for x, own in pairs]
    return _joined(found, pull[1])


def _stored_like(source: Tensor, gradient: Tensor) -> Tensor:
    """The gradient with the strides that the compiler was promised."""
    if gradient.stride() == source.stride() and not gradient.storage_offset():
        return gradient
    promised = torch.empty_like(source)
    same = gradient.stride() == promised.stride() and not gradient.storage_offset()
    return gradient if same else promised.copy_(gradient)


def _backward_shapes(*packed: Any) -> Values:
    _, out, lse, _, _ = packed[_PACKED:]
    sources = _gradient_sources(DENSE.unpack(packed[:_PACKED]))
    return _joined([out.new_empty(0) if x is None else torch.empty_like(x) for x in sources], lse)


def _derivative_shapes(*packed: Any) -> list[Tensor]:
    like: dict[Any, Tensor] = dict(zip(("out", "lse"), _new_results(packed, True), strict=True))
    arguments = DENSE.unpack(packed[:_PACKED])
    _, names = roles(arguments, packed[_PACKED])
    return [torch.empty_like(like[n] if n in like else tensor_named(arguments, n)) for n in names]


def _derivative(*packed: Any) -> list[Tensor]:
    arguments, results = DENSE.unpack(packed[:_PACKED]), _derivative_shapes(*packed)
    wide = torch.promote_types(packed[0].dtype, torch.float32)
    with torch.inference_mode(False), torch.no_grad():
        # Copies, since autograd cannot keep a tensor that was made in inference mode.
        own = tree_map_only(
            Tensor, lambda x: (x.clone() if x.is_inference() else x).detach(), arguments
        )
        call = request.plain_call(request.check_arguments(DENSE, own))
        sums = [torch.zeros_like(result, dtype=wide) for result in results]
        add_derivative(call, arguments, *packed[_PACKED:], sums)  # type: ignore[call-arg]
    return [result.copy_(total) for result, total in zip(results, sums, strict=True)]


class _OperatorStep:
    """What `Attention` takes in place of a `Step` inside the operator's autograd kernel."""

    op, returns_both = DENSE, True

    def __init__(self, forward: Callable[[], Any], packed: Values) -> None:
        self._forward: Any = forward
        self.tensor_count, self.captures = tensor_count(packed), bool(packed[CAPTURED])

    def forward(self, values: Values) -> Any:
        forward, self._forward = self._forward, None  # It holds the call's tensors.
        out, lse = forward()
        self.gives_lse = lse.dim() > 1
        return out, lse

    def backward(self, values: Values) -> None:
        return None

    def explicit(self, arguments: Values, lse: Tensor) -> Values:
        return arguments


def _forward_autograd(keys: Any, *packed: Any) -> Any:
    """The operator's autograd kernel.

    It decides on each run whether a backward pass follows, so a program that was exported without
    gradients can be trained later.
    """
    flops.teach_counters()
    refuse_tracked(DENSE.names[5:], packed[5:COUNT])
    operator = torch.ops.attnkit.attention.default
    program = packed[PROGRAM] and Program.parse(packed[PROGRAM])
    tensors = packed[:5]
    if program:
        tensors += tuple(packed[CAPTURED][slot] for slot in program.differentiable)
    if not is_tracked(tensors):
        return below_autograd(operator, keys, packed)
    request.check_trainable(packed[0].dtype, skips=False)
    if needs_gradient(*tensors):
        mask_grad = packed[PLACES["mask_grad"]] or getattr(packed[3], "requires_grad", False)
        packed = changed(packed, grad=True, mask_grad=mask_grad)
        if program:
            pairs = zip(program.tensors, packed[CAPTURED], strict=True)
            wanted = [form.needs_grad or tensor.requires_grad for form, tensor in pairs]
            packed = changed(packed, program=program.with_gradients(wanted).text)
    step = _OperatorStep(partial(below_autograd, operator, keys, packed), packed)
    out, lse = at_this_level(Attention, step, DENSE.unpack(packed), *packed[:5], *packed[CAPTURED])
    return out, lse if packed[PLACES["return_lse"]] else lse.detach()


def _backward_autograd(keys: Any, *packed: Any) -> Any:
    compute = partial(below_autograd, torch.ops.attnkit.attention_backward.default, keys, packed)
    arguments, (_, out, lse, d_out, d_lse) = DENSE.unpack(packed[:_PACKED]), packed[_PACKED:]
    tensors = [tensor_named(arguments, name) for name in differentiable(arguments)]
    if not is_tracked([*tensors, d_out, d_lse]):
        return compute()
    # `out` and `lse` are functions of the call's tensors, which the derivative works out anew.
    tensors += [d_out, torch.zeros_like(lse) if d_lse is None else d_lse]
    asked = [source is not None for source in _gradient_sources(arguments)]

    def compute_asked() -> list[Tensor]:
        return list(compress(_split(arguments, compute()), asked))

    found = iter(at_this_level(Derivative, compute_asked, DENSE, arguments, "b", *tensors))
    return _joined([next(found) if wanted else out.new_empty(0) for wanted in asked], lse)


def _derivative_autograd(keys: Any, *packed: Any) -> Any:
    compute = partial(below_autograd, torch.ops.attnkit.attention_derivative.default, keys, packed)
    arguments, (steps, vectors) = DENSE.unpack(packed[:_PACKED]), packed[_PACKED:]
    tensors = [tensor_named(arguments, name) for name in differentiable(arguments)] + vectors
    if not is_tracked(tensors):
        return compute()
    return list(at_this_level(Derivative, compute, DENSE, arguments, steps, *tensors))


_PULL = "bool has_all_keys, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse"
# `is_grads_batched` refuses an operator that takes the first, and `torch.jit.trace` the second.
_BACKWARD = DENSE.schema().replace("Tensor[]", "Tensor?[]")
define(
    f"attention({DENSE.schema()}) -> (Tensor, Tensor)",
    *(_forward, _forward_shapes, _forward_autograd, batching.map_forward),
)
define(
    f"attention_backward({_BACKWARD}, {_PULL}) -> ({', '.join(['Tensor'] * 6)})",
    *(_backward, _backward_shapes, _backward_autograd, batching.map_backward),
)
define(
    f"attention_derivative({DENSE.schema()}, str steps, Tensor[] vectors) -> Tensor[]",
    *(_derivative, _derivative_shapes, _derivative_autograd, batching.map_derivative),
)
