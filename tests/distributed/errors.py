"""Scenarios in which one rank's bad input must raise on all."""

import pytest
import torch
import torch.distributed as dist

import attnkit
from attnkit.distributed import shard
from tests.distributed.support import matches_one_process, tensors


def bad_documents_are_an_error_everywhere(function):
    shards, last = [shard(x, 2) for x in tensors()], dist.get_rank() == dist.get_world_size() - 1
    with pytest.raises(attnkit.InputError, match=r"same call.*cu_seqlens is"):
        function(*shards, cu_seqlens=[0, 7 + last, 48])
    for offsets in ([0, 49], [0, 9, 8], [0.5], [], [[0, 48]] * 3):
        with pytest.raises(attnkit.InputError, match="cu_seqlens"):
            function(*shards, cu_seqlens=offsets if last else [0, 48])


def disagreement_is_an_error_everywhere(function):
    last = dist.get_rank() == dist.get_world_size() - 1
    q, k, v = tensors()
    with pytest.raises(attnkit.InputError, match=r"\(2, 4, 48, 16\).*\(2, 4, 16, 16\)"):
        function(q[:, :, :16] if last else q, k, v)
    with pytest.raises(attnkit.InputError, match="causal is True"):
        function(q, k, v, causal=last)
    with pytest.raises(attnkit.InputError, match="needs a gradient"), torch.set_grad_enabled(last):
        function(q, k, v)
    with pytest.raises(attnkit.InputError, match="v is a tensor of float32"):
        function(q, k, v.float() if last else v)
    with pytest.raises(attnkit.InputError, match="two equal chunks"):
        function(q[:, :, :3], k, v)
    matches_one_process(function)
