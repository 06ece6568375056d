"""An MLA layer's calls, on tensors as vLLM lays them out. The cache is `(pages, page, D)`."""

from torch import Tensor

from attnkit.integrations.vllm.batch import Batch
from attnkit.ops.serving import append_kv, mla_decode


def store(latent: Tensor, rope: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None) -> None:
    """Writes `latent (tokens, D - r)` and `rope (tokens, 1, r)`. `scale` is an FP8 cache's."""
    slots = slots.flatten()
    latent, rope, pages = latent[: len(slots), None], rope[: len(slots)], cache[:, :, None]
    if rope.shape[-1]:
        # The two parts are written as if they were a key and a value, which saves concatenating
        # them.
        latents, ropes = pages.split([latent.shape[-1], rope.shape[-1]], -1)
        append_kv(latent, rope, latents, ropes, slots, k_scale=scale, v_scale=scale)
    else:
        append_kv(latent, None, pages, None, slots, k_scale=scale)


def attend(
    q: Tensor | tuple[Tensor, Tensor],
    cache: Tensor,
    batch: Batch,
    *,
    scale: float,
    value_dim: int,
    cache_scale: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`(tokens, H, value_dim)` from absorbed queries, which may be a `(latent, rope)` pair."""
    if isinstance(q, tuple) and not q[1].shape[-1]:
        q = q[0]
    if batch_invariant and batch.causal and batch.max_query_len > 1:
        batch = batch.one_query_each(len(q[0] if isinstance(q, tuple) else q), cache.shape[1])
    out: Tensor = mla_decode(
        q,
        cache[:, :, None],
        batch.block_table,
        batch.seq_lens,
        cu_seqlens_q=batch.query_start_loc,
        max_seqlen_q=batch.max_query_len,
        max_seqlen_k=batch.key_bound,
        scale=scale,
        causal=bool(batch.causal),
        k_scale=cache_scale,
        value_dim=value_dim,
        batch_invariant=batch_invariant,
    )
    return out
