"""Checks `MlaWeights`, from which the sizes of a layer are taken."""

import torch
from torch import Tensor

from attnkit.dispatch.mla_weights import Linear, MlaWeights, QuantizedLinear, matrix_of
from attnkit.errors import InputError
from attnkit.ops import checks
from attnkit.ops.checks import FLOATS, bad
from attnkit.ops.serving.forms import check_divisor, check_shaped


def check_weights(weights: MlaWeights, hidden: Tensor) -> MlaWeights:
    """The weights as `MlaPreprocessCall` holds them."""
    device, dtypes = hidden.device, (hidden.dtype,)
    uk = check_shaped("weights.uk", weights.uk, device, dtypes, "(H, plain, latent)", *[None] * 3)
    heads, plain, latent = uk.shape
    kv_gamma = _check_vector("weights.kv_gamma", weights.kv_gamma, hidden, FLOATS, latent)
    q_gamma = _check_vector("weights.q_gamma", weights.q_gamma, hidden, FLOATS, None)
    rank = q_gamma.shape[0]
    for name, tensor in (("weights.uk", uk), ("weights.q_gamma", q_gamma)):
        if tensor.numel() == 0:
            raise bad(name, tensor, "of sizes of at least 1")
    down = _check_linear("weights.down", weights.down, hidden, None, hidden.shape[1])
    rope = matrix_of(down).shape[0] - latent - rank
    if rope < 2 or rope % 2 or hidden.shape[1] == 0:
        rows = f"{latent} latent rows, an even number of rope rows and {rank} query rows"
        raise bad("weights.down", matrix_of(down), f"of {rows}, none of them empty")
    eps = checks.check_number("weights.eps", weights.eps)
    if eps < 0:
        raise bad("weights.eps", eps, "at least 0")
    q_beta = weights.q_beta
    return MlaWeights(
        down,
        _check_linear("weights.up", weights.up, hidden, heads * (plain + rope), rank),
        uk,
        q_gamma,
        kv_gamma,
        None if q_beta is None else _check_vector("weights.q_beta", q_beta, hidden, FLOATS, rank),
        eps,
    )


def check_scalar(name: str, value: object, device: torch.device, divisor: bool = True) -> Tensor:
    """A number or a tensor of one element, as float32 `(1,)`."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise bad(name, value, "a number or a tensor with one element")
        # Zero points are often stored as integers.
        value = value.reshape(1) if value.is_floating_point() else value.reshape(1).float()
    return (check_divisor if divisor else checks.check_scale_factor)(name, value, (1,), device)


def _check_vector(
    name: str, value: object, like: Tensor, dtypes: tuple[torch.dtype, ...], size: int | None
) -> Tensor:
    return check_shaped(name, value, like.device, dtypes, "(channels,)", size).contiguous()


def _check_linear(
    name: str, layer: Linear, hidden: Tensor, outputs: int | None, inputs: int
) -> Linear:
    device, shape = hidden.device, ("(out, in)", outputs, inputs)
    if not isinstance(layer, QuantizedLinear):
        if not isinstance(layer, Tensor) or layer.dtype == torch.int8:
            raise bad(name, layer, "a float tensor or a QuantizedLinear")
        return check_shaped(name, layer, device, (hidden.dtype,), *shape)
    weight = check_shaped(f"{name}.weight", layer.weight, device, (torch.int8,), *shape)
    rows = weight.shape[0]
    descale = _check_vector(f"{name}.descale", layer.descale, hidden, (torch.float32,), rows)
    bias, offset = layer.bias, layer.input_offset
    if layer.input_scale is None:
        if bias is not None or offset is not None:
            given = "input_offset" if bias is None else "bias"
            raise InputError(f"{name}.{given} is given and input_scale is None; it needs the scale")
        return QuantizedLinear(weight, descale)
    return QuantizedLinear(
        weight,
        descale,
        None if bias is None else _check_vector(f"{name}.bias", bias, hidden, (torch.int32,), rows),
        check_scalar(f"{name}.input_scale", layer.input_scale, device),
        check_scalar(f"{name}.input_offset", 0 if offset is None else offset, device, False),
    )
