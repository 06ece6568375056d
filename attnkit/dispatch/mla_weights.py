"""The weights of one latent attention layer, as `mla_preprocess` takes them."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class QuantizedLinear:
    """A linear layer with int8 weights, whose input is rounded to int8 on the way in.

    With `input_scale`, `x8 = round(x / input_scale + input_offset)` and
    `y = (x8 @ weight.T + bias) * descale`. Without it each token has its own scale
    `t = max|x| / 127`, `x8 = round(x / t)` and `y = (x8 @ weight.T) * descale * t`.
    """

    weight: Tensor
    """int8 `(out, in)`."""
    descale: Tensor
    """float32 `(out,)`."""
    bias: Tensor | None = None
    """int32 `(out,)`. Only with `input_scale`, like `input_offset`."""
    input_scale: Tensor | float | None = None
    input_offset: Tensor | float | None = None


Linear = Tensor | QuantizedLinear


def matrix_of(layer: Linear) -> Tensor:
    """The layer's `(out, in)` matrix."""
    return layer.weight if isinstance(layer, QuantizedLinear) else layer


@dataclass(frozen=True, eq=False)
class MlaWeights:
    """The projections from hidden states to absorbed queries and latent keys."""

    down: Linear
    """`(latent + rope + query rank, hidden)`."""
    up: Linear
    """`(H * (plain + rope), query rank)`."""
    uk: Tensor
    """`(H, plain, latent)`."""
    q_gamma: Tensor
    """`(query rank,)`, like `q_beta`."""
    kv_gamma: Tensor
    """`(latent,)`."""
    q_beta: Tensor | None = None
    eps: float = 1e-6
