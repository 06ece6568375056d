"""What a dense kernel is compiled for."""

from dataclasses import dataclass

from attnkit.backends.triton.functions import NO_HOOK, Hook


@dataclass(frozen=True, kw_only=True)
class Config:
    """A program holds one tile of lines, and the tiles of the other side stream past it.

    It holds query rows and streams keys, except where it computes dK and dV.
    """

    held: int
    step: int
    holds_keys: bool = False
    fused: bool = False
    """Whether a program that holds keys adds to the gradient of the queries too."""
    remainders: bool = False
    """Whether a program that holds rows only adds up the weights of those with a large LSE."""
    pack: int = 1
    """How many query heads of one KV head share a tile of rows."""
    head_dim: int
    value_dim: int
    slice_width: int = 0
    """For heads too wide to hold, the channels of the result that one program computes, else 0."""
    piece: int = 64
    """How many channels of such heads a product reads at a time."""
    unrolls_pieces: bool = True
    """Whether the loop over those pieces is unrolled, which takes more registers."""
    paired: bool = False
    shared: bool = False
    """Whether several programs may divide the streamed tiles of one held tile among them."""
    warps: int = 4
    stages: int = 1
    descriptors: bool = False
    """Whether the streamed tiles may come through tensor descriptors (TMA)."""
    signed_scale: bool = False
    """Whether scaling may reverse the order of scores, or zero them."""
    biased: bool = False
    """Whether ALiBi, a float mask or a score function may add to the scores."""
    rereads_queries: bool = False
    """Whether the loop for large scores loads the queries again, to keep them out of AMD's LDS."""
    precision: str = "ieee"
    fast_tanh: bool = False
    fp8_format: str = ""
    hook: Hook = NO_HOOK


def chunk_widths(channels: int) -> tuple[int, int]:
    """Two powers of two that together cover `channels`, as Triton has no other sizes.

    The second is 0 if one is enough.
    """
    whole = max(1 << (channels - 1).bit_length(), 32)
    tail = max(1 << (channels - whole // 2 - 1).bit_length(), 32)
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)
