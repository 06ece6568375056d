"""A program as C++ for CUDA and HIP. csrc/common/functions.h describes what it defines.

Nothing of a user's text gets here: only the names of primitives, and numbers.
"""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from functools import cache

from attnkit.functions.bounds import Extreme
from attnkit.functions.kernel_form import bounds_for_kernels, for_kernels
from attnkit.functions.nodes import FLOATS, INDICES, INTEGERS, TRUE, Node, constant, ordered
from attnkit.functions.program import Program

TYPES = {"bool": "bool", "int32": "int", "int64": "i64", "float32": "float", "float64": "double"}
_STORED = TYPES | {"bool": "u8", "uint8": "u8", "int8": "signed char", "int16": "short"}
_STORED |= {"float16": "StoredFloat16", "bfloat16": "StoredBFloat16"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"quotient": "/", "shl": "<<", "shr": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_CALLS = {
    **{op: f"fast_{op}" for op in ("reciprocal", "exp2", "log2", "tanh")},
    **{op: f"exact_{op}" for op in ("abs", "floor", "round", "sqrt")},
    "fast_sqrt": "fast_sqrt",
    "rounded_mul": "rounded_product",
    "minimum": "lesser",
    "maximum": "greater",
}
_HEAD = "const Captured &c, const Pair &pair"


def fields(program: Program | None) -> list[tuple[str, str]]:
    """The name and the type of each member of `Captured`."""
    found = [("faults", "u64 *")]
    for slot, tensor in enumerate(program.tensors if program else ()):
        found.append((f"tensor{slot}", f"const {_STORED[tensor.dtype]} *"))
        found += [(f"gradient{slot}", "float *")] * tensor.needs_grad
    parameters = for_kernels(program, True).parameters if program else ()
    return found + [(name, TYPES[dtype]) for name, dtype in parameters]


@cache
def source(program: Program | None, coarse: bool = True) -> str:
    """`Captured` and `Hook`, for namespace `attnkit` after common/functions.h."""
    members = "".join(f"  {kind} {name};\n" for name, kind in fields(program))
    hook = "".join(_hook(program, coarse)) if program else ""
    return f"struct Captured {{\n{members}}};\nstruct Hook : NoHook<Captured> {{\n{hook}}};\n"


def _hook(program: Program, coarse: bool) -> Iterator[str]:
    form = for_kernels(program, coarse)
    flags: dict[str, bool] = {}
    if form.visible is not None:
        flags |= {"kMask": True, "kChecksMask": form.mask_inside is not TRUE}
        yield _function(
            f"static bool visible({_HEAD}, bool &inside)",
            "inside = {}; return {};",
            [form.mask_inside, form.visible],
        )
    if form.score is not None and form.slope is not None:
        entries = [node for entry in form.gradients for node in entry[1:]]
        flags |= {"kScore": True, "kChecksScore": form.score_inside is not TRUE}
        flags["kHasSlope"] = not form.slope.is_constant(1)
        flags["kDerivativeReadsScore"] = form.derivative_reads_score
        flags["kLightScore"] = form.has_light_score
        yield f"  static constexpr int kGradients = {len(form.gradients)};\n"
        yield _function(
            f"static float change({_HEAD}, float score, bool &inside)",
            "inside = {}; return {};",
            [form.score_inside, form.score],
        )
        yield _function(f"static float slope({_HEAD}, float score)", "return {};", [form.slope])
        adds = (f"add({n}, c.gradient{x.slot} + {{}}, {{}});" for n, x in enumerate(form.gradients))
        signature = f"static void gradients({_HEAD}, float score, Add add)"
        yield "  template <class Add>\n" + _function(signature, " ".join(adds), entries)
    for name, value in flags.items():
        yield f"  static constexpr bool {name} = {str(value).lower()};\n"


@cache
def bounds_source(program: Program, rows: int, keys: int) -> str:
    """`RowExtremes`, `KeyExtremes` and `TileBounds`, to follow `source`."""
    plan = bounds_for_kernels(program, rows, keys)
    extremes = "const RowExtremes &row, const KeyExtremes &key"
    signature = f"TileBounds({_HEAD}, {extremes})"
    return (
        _extremes("RowExtremes", plan.row_extremes)
        + _extremes("KeyExtremes", plan.key_extremes)
        + "struct TileBounds {\n  bool shows, hides;\n"
        + _function(signature, "shows = {}; hides = {};", [plan.shows, plan.hides])
        + "};\n"
    )


def _extremes(name: str, extremes: Sequence[Extreme]) -> str:
    members, include, merge = "", "", ""
    for leaf, _, least in extremes:
        limits = INTEGERS.get(leaf.dtype, (-float("inf"), float("inf")))
        member, pick = f"extreme{leaf.value[1]}", "lesser" if least else "greater"
        start = _literal(constant(limits[least], leaf.dtype))
        members += f"  {TYPES[leaf.dtype]} {member} = {start};\n"
        include += f"{member} = {pick}({member}, {{}}); "
        merge += f"{member} = {pick}({member}, other.{member}); "
    return (
        f"struct {name} {{\n{members}"
        + _function(f"void include({_HEAD})", include, [extreme.node for extreme in extremes])
        + _function(f"void merge(const {name} &other)", merge, [])
        + "};\n"
    )


def _function(signature: str, ending: str, results: Sequence[Node]) -> str:
    """`ending` has a pair of braces for each result."""
    names: dict[Node, str] = {}
    lines: list[str] = []
    for node in ordered(*results):
        text = _expression(node, [names[arg] for arg in node.args])
        names[node] = f"v{len(lines)}" if node.args else text
        lines += [f"const {TYPES[node.dtype]} {names[node]} = {text};"] * bool(node.args)
    lines.append(ending.format(*(names[result] for result in results)))
    return f"  DEVICE {signature} {{\n" + "".join(f"    {line}\n" for line in lines) + "  }\n"


def _literal(node: Node) -> str:
    kind = TYPES[node.dtype]
    if node.dtype not in FLOATS:
        return (
            f"{kind}({int(node.value) % 2**64}ull)" if node.value < 0 else f"{kind}({+node.value})"
        )
    # By its bits, which also serves an infinity and a NaN.
    if node.dtype == "float32":
        (bits,) = struct.unpack("I", ctypes.c_float(node.value))
        return f"from_bits<float>({bits:#x}u)"
    return f"from_bits<double>({struct.unpack('Q', ctypes.c_double(node.value))[0]:#x}ull)"


def _expression(node: Node, args: list[str]) -> str:
    op, kind = node.op, TYPES[node.dtype]
    if op in _INFIX:
        if node.value:
            # Unsigned arithmetic may wrap, and its division is the quicker.
            args = [f"{'u32' if kind == 'int' else 'u64'}({arg})" for arg in args]
        return f" {_INFIX[op]} ".join(args)
    if op in _CALLS:
        return f"{_CALLS[op]}({', '.join(args)})"
    if op in INDICES:
        return f"pair.{op}"
    if op == "constant":
        return _literal(node)
    forms = {
        "score": "score",
        "parameter": "c.{value}",
        "extreme": "{value[0]}.extreme{value[1]}",
        "load": "read_entry(c.tensor{value} + {0})",
        "cast": "{kind}({0})",
        "bitcast": "from_bits<{kind}>({0})",
        "where": "{0} ? {1} : {2}",
        "not": "!{0}",
        "neg": "-{0}",
    }
    return forms[op].format(*args, kind=kind, value=node.value)
