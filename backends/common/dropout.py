"""Whether a weight is dropped: the same function as csrc/common/dropout.h.

Torch has no arithmetic on uint32, so the words are int32, which wrap to the same bits.
"""

import math

import torch
from torch import Tensor


def _signed(word: int) -> int:
    return word - 2**32 if word >= 2**31 else word


_FIRST, _SECOND = _signed(0x7FEB352D), _signed(0x846CA68B)
_ROW_STEP, _KEY_STEP = _signed(0x9E3779B9), _signed(0x85EBCA6B)


def threshold(dropout_p: float) -> int:
    """A weight is kept if its 32-bit hash is at least this."""
    return math.floor(dropout_p * 2**32)


def _fold(x: Tensor, bits: int) -> Tensor:
    return (x >> bits).bitwise_and_(2 ** (32 - bits) - 1).bitwise_xor_(x)


def _mix(x: Tensor) -> Tensor:
    return _fold(_fold(_fold(x, 16) * _FIRST, 15) * _SECOND, 16)


def line_hashes(
    seed: Tensor, batches: range, heads: int, rows: range, keys: range
) -> tuple[Tensor, Tensor]:
    """A word for each row, as `(B, H, rows, 1)`, and for each key, as `(B, H, 1, keys)`."""

    def axis(span: range, trailing: int) -> Tensor:
        indices = torch.arange(span.start, span.stop, dtype=torch.int32, device=seed.device)
        return indices.view(-1, *[1] * trailing)

    low, high = seed.int(), (seed >> 32).int()
    row_base = _mix(_mix(_mix(low + _ROW_STEP) ^ high) + axis(batches, 3))
    row_base = _mix(row_base + axis(range(heads), 2))
    key_base = _mix(row_base ^ high ^ _KEY_STEP)
    return _mix(row_base + axis(rows, 1) * _ROW_STEP), _mix(key_base + axis(keys, 0) * _KEY_STEP)


def kept(row_hash: Tensor, key_hash: Tensor, dropout_p: float) -> Tensor:
    """An int32 for each pair of those rows and keys: 1 if its weight is kept, else 0."""
    hashed = _fold((row_hash ^ key_hash).mul_(_FIRST), 15).mul_(_SECOND)
    # Flipping the top bit turns the unsigned order into the signed one.
    return hashed.bitwise_xor_(-(2**31)).ge_(threshold(dropout_p) - 2**31)


def keep_mask(
    seed: Tensor, dropout_p: float, batches: range, heads: int, rows: range, keys: range
) -> Tensor:
    """True where a weight is kept: `(batches, heads, rows, keys)`, for one int64 `seed`."""
    return kept(*line_hashes(seed, batches, heads, rows, keys), dropout_p).bool()
