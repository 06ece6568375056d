"""Compiles dense kernels for chips that are not there, and prints what is wrong with them.

Run it without TRITON_INTERPRET: `python -m tests.triton_backend.survey CHECK [--exhaustive]`.
"""

import re
import sys
from dataclasses import replace
from itertools import islice, product

import torch

from attnkit.backends.triton import backend
from attnkit.backends.triton.dense.config import Config
from attnkit.backends.triton.dense.shared_memory import shared_memory
from attnkit.dispatch.calls import BackwardCall
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device
from attnkit.dispatch.samples import Sampler, forward_call
from attnkit.functions.trace import trace
from attnkit.testing import Case, Shape, random_cases
from tests.triton_backend.compiling import recorded_launches, sources_compiled_ahead

ARCHS = ("sm80", "sm86", "sm90", "sm100", "gfx90a", "gfx942", "gfx950", "gfx1100")
OPS = ("forward", "backward")
SMALL, LONG, DECODE = Shape(2, 70, 144), Shape(8, 8192, 8192), Shape(8, 1, 8192)


def launches_of(case, arch, shape=SMALL, knobs=None, functions=None):
    problem = case.problem(describe_device(arch), shape)
    call = forward_call(Sampler(problem, torch.device("cpu")))
    if functions:
        problem, call.functions = replace(problem, program=functions.program), functions
    if case.op == "backward":
        out, mask_grad = call.new_output(), "mask_grad" in case.features
        call = BackwardCall(
            forward=call, out=out, lse=call.new_lse(), d_out=out, needs_mask_grad=mask_grad
        )
    with recorded_launches() as launches:
        backend.kernel(problem, knobs or case.knobs or default_knobs(case, arch, LONG))(call)
    return launches


def default_knobs(case, arch, shape):
    return decide(case.problem(describe_device(arch), shape), backend="triton").knobs


def attention_kernels(launches):
    """Each launch of a kernel that multiplies tiles, with its `Config`."""
    for launch in launches:
        for value in launch.source.constants.values():
            if isinstance(value, Config) and value.head_dim:
                yield launch, value


def overflows(case, arch, knobs):
    problem = case.problem(describe_device(arch))
    for launch, config in attention_kernels(launches_of(case, arch, knobs=knobs)):
        used, room = launch.shared_memory(arch), problem.device.shared_memory
        # A bound that holds here keeps `variants` right for chips of other sizes too.
        bound = room if launch.name == "_mask_gradient" else shared_memory(problem, config)
        if used > min(room, bound):
            yield f"{arch} {case.id} {knobs} {launch.name}: {used} > {bound} or {room}"


def default_tiles(exhaustive):
    # The largest heads that are held whole, and the largest of all.
    heads = [("bfloat16", 256, 256), ("float32", 128, 128), ("float32", 576, 576)]
    rare = [("bfloat16", 128, 128), ("bfloat16", 576, 576), ("float16", 192, 128)]
    rare += [("float32", 64, 64), ("float16", 64, 64), ("float16", 96, 96), ("float16", 512, 512)]
    for index, arch in enumerate(ARCHS):
        for dtype, dim, value_dim in heads + rare if exhaustive else [heads[index % 3]]:
            for op in OPS:
                case = Case(op=op, dtype=dtype, head_dim=dim, value_dim=value_dim)
                shapes = (LONG, SMALL, DECODE) if exhaustive and op == "forward" else (LONG,)
                for shape in shapes:
                    yield from overflows(case, arch, default_knobs(case, arch, shape))


def listed_variants(exhaustive):
    for seed, arch in enumerate(ARCHS):
        for op in OPS if exhaustive else [OPS[seed % 2]]:
            stream = random_cases(backend, describe_device(arch), op, seed=seed, shapes=[SMALL])
            # Those run the paged kernels, which have a survey of their own.
            stream = (case for case in stream if case.knobs["schedule"] != "stream_k")
            for case in islice(stream, 20 if exhaustive else 1):
                yield from overflows(case, arch, case.knobs)


def machine_code(exhaustive):
    everything = {"causal", "softcap", "alibi", "sinks", "gqa", "dropout", "lse"}
    extras = [{"mask"}, {"varlen"}, {"mask", "float_mask", "mask_scale", "mask_grad"}]
    for index, arch in enumerate(ARCHS if exhaustive else ("sm80", "sm100", "gfx942", "gfx1100")):
        for extra in extras if exhaustive else [extras[index % 3]]:
            for op in OPS if exhaustive else [OPS[index % 2]]:
                case = Case(
                    op=op, head_dim=96, value_dim=64, features=frozenset(everything | extra)
                )
                for launch in launches_of(case, arch, knobs=default_knobs(case, arch, SMALL)):
                    yield from (f"{arch} {case.id}: {fault}" for fault in faults(launch, arch))


def faults(launch, arch):
    compiled = launch.compile(arch)
    used, quick = compiled.metadata.shared, launch.shared_memory(arch)
    if used != quick or used > describe_device(arch).shared_memory:
        yield f"{launch.name} takes {used} bytes, and the quick count says {quick}"
    if (getattr(compiled.metadata, "tmem_size", 0) or 0) > 512:
        yield f"{launch.name} overflows tensor memory"
    layouts = softmax_layouts(compiled.asm["ttgir"])
    if len(layouts) > 1 or (not layouts and launch.name.endswith(("forward", "gradients"))):
        yield f"{launch.name}'s main loop computes the softmax in each of {layouts}"


def softmax_layouts(ttgir):
    """Of the innermost loops. On RDNA, Triton repeats the softmax in the step that it peels off."""
    loops = re.findall(r"^(?=( +).*scf\.for .*\n((?:\1 .*\n)*))", ttgir, re.MULTILINE)
    exponents = [body for _, body in loops if "math.exp2" in body]
    innermost = [a for a in exponents if not any(b != a and b in a for b in exponents)]
    return set(re.findall(r"math\.exp2 .*tensor<\d+x\d+xf32, (#\w+)", "".join(innermost)))


def lengths(exhaustive):
    shapes = [Shape(40, 2, 17), Shape(5, 16, 4099), Shape(40, 129, 31), Shape(2, 1024, 1023)]
    # These have one more backward pass, for their exact deltas.
    few_rows = [Shape(1, 2, 17), Shape(1, 3, 1023)]
    for op in OPS:
        for features in ({"causal", "gqa"}, {"varlen", "window"}, {"mask", "dropout"}):
            case = Case(op=op, head_dim=40, value_dim=40, features=frozenset(features))
            case = replace(case, knobs=default_knobs(case, "sm90", LONG))
            sources = {}
            for shape in shapes + few_rows:
                extra = op == "backward" and shape in few_rows
                for position, launch in enumerate(launches_of(case, "sm90", shape)):
                    key = extra, position, launch.name
                    sources.setdefault(key, set()).add(launch.source.hash())
            yield from (f"{case.id}: {key}" for key, found in sources.items() if len(found) > 1)


def functions(exhaustive):
    """The scan and both passes with a user's functions, which also are part of a kernel's key."""
    features = frozenset({"mask_mod", "score_mod", "gqa", "varlen"})
    forward = Case(op="forward", head_dim=32, value_dim=32, features=features)
    backward = replace(forward, op="backward", features=features | {"captured_grad"})
    small = {"block_m": 32, "block_n": 32, "prefetch": True, "schedule": "tiles"}
    sample = [("sm90", forward), ("gfx942", backward)]
    for arch, case in product(ARCHS, (forward, backward)) if exhaustive else sample:
        launches = launches_of(
            case, arch, knobs=None if exhaustive else small | {"backward": "fused"}
        )
        for launch in launches if exhaustive or case is forward else launches[-1:]:
            yield from (f"{arch} {case.id}: {fault}" for fault in faults(launch, arch))

    def keys(mask):
        traced = trace(torch.device("cpu"), mask, None, "float32")
        case = replace(forward, features=frozenset({"mask_mod"}))
        return [launch.source.hash() for launch in launches_of(case, "sm90", functions=traced)]

    first, again = (keys(lambda b, h, i, j: i * factor > j) for factor in (0.5, 0.25))  # noqa: B023
    if first != again or set(first) & set(keys(lambda b, h, i, j: i * 0.5 < j)):
        yield "kernels are not keyed by the program alone"


def radeon_spills(exhaustive):
    sample = [("gfx1100", "bfloat16", 128, {"causal", "gqa"}, op) for op in OPS]
    sample += [("gfx1100", "float32", 64, {"causal", "gqa"}, "forward")]
    options = ({"causal", "gqa"}, {"varlen", "window"}, {"mask", "dropout"})
    archs, dims = ("gfx1100", "gfx1201"), (64, 128, 256)
    every = [*product(archs, ["bfloat16"], dims, options, OPS)]
    every += product(archs, ["float32"], (16, *dims), options[:1], OPS)
    for arch, dtype, dim, features, op in every if exhaustive else sample:
        case = Case(op=op, dtype=dtype, head_dim=dim, value_dim=dim, features=frozenset(features))
        for launch, _ in attention_kernels(launches_of(case, arch)):
            if spills := launch.spills(arch):
                yield f"{arch} {case.id}: {launch.name} spills {spills} registers"


def lossy_products(exhaustive):
    """Hopper's 8-bit products keep 14 bits, and gfx90a's float16 ones flush small values."""
    for arch, dtype, kind, needed, lossy in [
        ("sm90", "float8_e4m3fn", "ptx", r"wgmma\S*\.f16\.f16", r"mma\S*\.e4m3"),
        ("gfx90a", "float16", "amdgcn", r"v_mfma_f32_\w+f32", r"v_mfma_f32_\w+\df16"),
    ]:
        case = Case(op="forward", dtype=dtype, head_dim=64, value_dim=64)
        (launch,) = launches_of(case, arch, knobs=default_knobs(case, arch, SMALL))
        code = launch.compile(arch).asm[kind]
        if re.search(lossy, code) or not re.search(needed, code):
            yield f"{arch} {case.id}: {set(re.findall(lossy, code))} in place of {needed}"


def compiled_ahead(exhaustive):
    """No call of any lengths needs a kernel that `compile_ahead` left out."""
    device = describe_device("sm90")
    dense = [
        ("forward", "float8_e4m3fn", {"varlen", "gqa"}, {}),
        ("forward", "float32", {"mask", "padding_mask"}, {}),
        ("forward", "bfloat16", {"gqa"}, {"schedule": "stream_k", "block_m": 16}),
        ("backward", "float16", {"mask_mod", "score_mod", "captured_grad"}, {}),
        ("backward", "bfloat16", {"mask", "float_mask", "mask_grad", "gqa"}, {}),
    ]
    shapes = [Shape(1, 3, 21), Shape(1, 1, 3000), Shape(3, 80, 64), Shape(2, 700, 333)]
    for op, dtype, features, wishes in dense:
        case = Case(op=op, dtype=dtype, head_dim=32, value_dim=32, features=frozenset(features))
        knobs = {**default_knobs(case, "sm90", SMALL), **wishes}
        ahead = sources_compiled_ahead(backend.kernel(case.problem(device, SMALL), knobs))
        for shape in [*shapes, Shape(600, 2, 2)]:
            for launch in launches_of(case, "sm90", shape, knobs):
                if launch.source.hash() not in ahead:
                    yield f"{case.id} {shape}: {launch.name} was not compiled ahead"


CHECKS = {
    check.__name__: check
    for check in (
        default_tiles,
        listed_variants,
        machine_code,
        lengths,
        functions,
        radeon_spills,
        lossy_products,
        compiled_ahead,
    )
}

if __name__ == "__main__":
    for fault in CHECKS[sys.argv[1]]("--exhaustive" in sys.argv):
        print(fault, flush=True)
