"""Ragged calls on one backend, for compute-sanitizer to watch."""

import sys
from dataclasses import replace

import torch

from attnkit.testing import Case, Shape, make_arguments, run_call, serving
from tests.ops.support import TARGET
from tests.serving.support import BACKENDS, CALLS

DENSE_SHAPES = (Shape(2, 77, 333), Shape(1, 261, 130), Shape(1, 650, 650))
CROWD = Shape(300, 9, 9)
"""So many tiles that each block takes several. A race needs shared memory to be used again."""
DENSE = (
    (64, 64, "causal gqa lse"),
    (96, 96, "mask"),
    (128, 128, "varlen causal q_offset dropout"),
    (192, 128, "mask float_mask mask_grad alibi"),
    (256, 256, "window sinks deterministic"),
    (80, 80, "varlen causal q_offset scales"),
    (328, 328, "varlen causal q_offset"),
    (128, 128, "mask_mod score_mod captured_grad varlen q_offset"),
    (64, 64, "mask_mod block_mask"),
)
SERVING = (
    ("paged", 128, 128, "causal gqa varlen", ""),
    ("paged", 64, 64, "causal gqa window scales", "float8_e4m3fn"),
    ("paged", 128, 128, "causal gqa mask_mod score_mod", ""),
    ("mla_decode", 576, 512, "causal lse", ""),
    ("mla_decode", 512, 512, "indices sinks", ""),
    ("mla_decode", 576, 512, "causal varlen window scales", "float8_e4m3fn"),
    ("paged", 128, 128, "causal gqa page_scales", "int8"),
    ("paged", 512, 512, "causal gqa", ""),
    ("mla_decode", 576, 512, "indices packed_656", "float8_e4m3fn"),
    ("append", 128, 128, "rotary", "float8_e4m3fn"),
    ("mla_preprocess", 576, 512, "int8_weights", ""),
)
PARTS = 4
DTYPE = "float16" if TARGET.arch == "sm75" else "bfloat16"


def exact(arguments):
    """In allocations of their own, so that a step past a tensor is a step past its memory."""
    return {
        name: x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
        for name, x in arguments.items()
    }


def run_dense(backend, head_dim, value_dim, features):
    dims = {"head_dim": head_dim, "value_dim": value_dim}
    if backend == "cuda" and TARGET.arch != "sm90" and ("scales" in features or head_dim > 256):
        return
    kind = {"op": "backward", "dtype": DTYPE}
    if "scales" in features:
        kind = {"dtype": "float8_e4m3fn"}
    case = Case(backend=backend, **kind, **dims, features=frozenset(features.split()))
    for shape in DENSE_SHAPES + (CROWD,) * (head_dim == 64):
        run_call(exact(make_arguments(case, shape, "cuda")))


def run_serving(backend, op, head_dim, value_dim, features, kv_dtype):
    if backend not in BACKENDS[op] or ("packed" in features and DTYPE == "float16"):
        return
    sizes = {"head_dim": head_dim, "value_dim": value_dim, "kv_dtype": kv_dtype, "dtype": DTYPE}
    case = serving.ServingCase(
        backend=backend, op=op, **sizes, features=frozenset(features.split())
    )
    for shape in serving.serving_shapes(op, 333):
        if (backend, op) == ("cuda", "paged") and "varlen" in features:
            mixed = replace(case, knobs={"schedule": "mixed"})
            CALLS[op](**exact(serving.make_arguments(mixed, shape, "cuda")))
        if (backend, op, TARGET.arch) == ("cuda", "paged", "sm90") and head_dim <= 128:
            tall = replace(case, knobs={"block_m": 128, "schedule": "tiles"})
            CALLS[op](**exact(serving.make_arguments(tall, shape, "cuda")))
        CALLS[op](**exact(serving.make_arguments(case, shape, "cuda")))
        if op in ("paged", "mla_decode"):
            uncut = replace(case, knobs={"schedule": "tiles", "kv_splits": 1})
            CALLS[op](**exact(serving.make_arguments(uncut, shape._replace(kv_len=900), "cuda")))


if __name__ == "__main__":
    backend, part = sys.argv[1], int(sys.argv[2])
    runs = [(run_dense, kind) for kind in DENSE] + [(run_serving, kind) for kind in SERVING]
    if sys.argv[3:] == ["dense"]:
        runs = runs[: len(DENSE)]
    for run, kind in runs[part::PARTS]:
        run(backend, *kind)
        torch.cuda.synchronize()
        print("ran", kind, flush=True)
