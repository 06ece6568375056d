"""Ragged calls on every GPU backend of ours, for compute-sanitizer to watch."""

import sys

import torch

from attnkit.testing import Case, Shape, make_arguments, run_call

SHAPES = (Shape(2, 77, 333), Shape(1, 261, 130))
KINDS = (
    (64, 64, "causal gqa lse"),
    (96, 96, "mask"),
    (128, 128, "varlen causal q_offset dropout"),
    (192, 128, "mask float_mask mask_grad alibi"),
    (256, 256, "window sinks deterministic"),
)


def main(backend, kinds):
    for head_dim, value_dim, features in kinds:
        case = Case(
            backend=backend,
            op="backward",
            head_dim=head_dim,
            value_dim=value_dim,
            features=frozenset(features.split()),
        )
        for shape in SHAPES:
            arguments = make_arguments(case, shape, "cuda")
            # Exact allocations, so that a step past a tensor is a step past its memory.
            exact = {
                name: x.detach().clone().requires_grad_(x.requires_grad)
                for name, x in arguments.items()
                if isinstance(x, torch.Tensor)
            }
            run_call(arguments | exact)
        torch.cuda.synchronize()
        print("ran", case.id)


if __name__ == "__main__":
    main(sys.argv[1], [KINDS[int(sys.argv[2])]])
