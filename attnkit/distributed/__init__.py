"""Context parallelism: attention over a sequence that is shared out among processes."""

from attnkit.distributed.ring import ring_attention
from attnkit.distributed.shards import gather, shard
from attnkit.distributed.ulysses import ulysses_attention

__all__ = ["gather", "ring_attention", "shard", "ulysses_attention"]
