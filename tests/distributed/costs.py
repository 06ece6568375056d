"""Scenarios of what context parallelism sends, computes and holds in memory."""

import weakref
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attnkit.distributed import ring, ring_attention, shard
from tests.distributed.support import tensors


def steps_without_work_send_nothing():
    size, shards = dist.get_world_size(), [shard(x, 2) for x in tensors()]
    # A window reaches only the two neighbouring ranks, and these documents no other rank.
    cases = ({"window": (3, 0)}, min(size - 1, 2)), ({"cu_seqlens": [*range(0, 49, 3)]}, 0)
    for options, hops in cases:
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as sent:
            out = ring_attention(*shards, **options)
            assert sent.call_count == hops
            torch.autograd.grad(out.sum(), shards)
        # Keys again, and their gradients, which make one more hop to get home.
        assert sent.call_count == 3 * hops + (hops > 0)


def causal_work_is_even_and_transfers_overlap_it():
    events, areas = [], []

    def noting(owner, name):
        original = getattr(owner, name)

        def noted(first, *rest):
            events.append(name[0])
            if name == "through_operator":
                areas.append(first[0].shape[2] * first[1].shape[2])
            return original(first, *rest)

        return mock.patch.object(owner, name, noted)

    shards = [shard(x, 2) for x in tensors()]
    with (
        noting(dist, "batch_isend_irecv"),
        noting(ring.DENSE, "through_operator"),
        noting(ring._Transfer, "wait"),
    ):
        ring_attention(*shards, causal=True)
    size = dist.get_world_size()
    assert "".join(events) == "btttw" + "bttw" * (size - 2) + "tt"
    assert sum(areas) == (2 * size + 1) * (48 // (2 * size)) ** 2


class PeakBytes(TorchDispatchMode):
    """The most memory that the tensors made under it held at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and id(storage := x.untyped_storage()) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_bytes(function):
    whole = tensors(q_len=512, kv_len=512, dim=128, value_dim=128, dtype=torch.float32)
    shards = [shard(x.detach(), 2).requires_grad_() for x in whole]

    def step():
        for x in shards:
            x.grad = None
        with PeakBytes() as meter:
            function(*shards, causal=True).sum().backward()
        return meter.peak

    # gloo's thread sometimes frees a sent buffer late, which can only lift the peak.
    return min(step() for _ in range(5))
