"""The processes of a group, and the check that they all make the same call."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import Self

from attnkit.errors import InputError
from attnkit.ops import checks

_STATEMENT_BYTES = 1024
_REFUSAL = "refused: "


@dataclass(frozen=True)
class Ranks:
    """This process within a group."""

    group: "dist.ProcessGroup | None"
    rank: int
    size: int

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None") -> Self:
        if not dist.is_available() or not dist.is_initialized():
            raise InputError("there is no process group; call torch.distributed.init_process_group")
        rank = dist.get_rank(group)
        if rank < 0:
            raise InputError(f"group must hold this process, which has rank {dist.get_rank()}")
        return cls(group, rank, dist.get_world_size(group))

    def all_gather(self, x: Tensor) -> list[Tensor]:
        x = x.detach().contiguous()
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x, self.group)
        return parts

    @contextmanager
    def agreeing(self, name: str, arguments: Mapping[str, object], check: bool) -> Iterator[None]:
        """Raises on every rank if the block raises on one, or if their arguments differ.

        Without it, the next transfer would wait for ever or mix tensors of different shapes.
        """
        if not check or self.size == 1:
            yield
            return
        gpu = next((x.device for x in arguments.values() if _is_on_gpu(x)), None)
        try:
            yield
        except Exception as error:
            self._exchange(_REFUSAL + str(error), gpu)
            raise
        facts = (f"{key} is {_describe(value)}" for key, value in sorted(arguments.items()))
        statements = self._exchange("\n".join([f"the call is {name}", *facts]), gpu)
        for rank, statement in enumerate(statements):
            if statement.startswith(_REFUSAL):
                raise InputError(f"rank {rank} {statement.splitlines()[0]}")
        for rank, statement in enumerate(statements):
            if statement != statements[0]:
                first, other = statements[0].splitlines(), statement.splitlines()
                raise InputError(
                    f"the ranks must make the same call, but on rank 0 {_only_in(first, other)}, "
                    f"and on rank {rank} {_only_in(other, first)}"
                )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _exchange(self, statement: str, gpu: torch.device | None) -> list[str]:
        text = statement.encode()
        if len(text) > _STATEMENT_BYTES:
            text = text[: _STATEMENT_BYTES - 80] + b"\n" + hashlib.sha256(text).hexdigest().encode()
        ours = torch.frombuffer(bytearray(text.ljust(_STATEMENT_BYTES)), dtype=torch.uint8)
        # A group that has a CPU backend, such as gloo, exchanges this without waiting for the GPU.
        if "cpu" not in dist.get_backend_config(self.group):
            ours = ours.to(gpu or torch.accelerator.current_accelerator())
        rows = torch.stack(self.all_gather(ours)).cpu().numpy()
        return [row.tobytes().decode(errors="replace").rstrip() for row in rows]


def _is_on_gpu(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_cuda


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        grad = checks.needs_gradient(value)
        return f"{checks.shown(value)} on {value.device.type}" + " that needs a gradient" * grad
    plain = value is None or isinstance(value, int | float | str | tuple | list | dict)
    return repr(value) if plain else f"a {type(value).__name__}"


def _only_in(lines: list[str], others: list[str]) -> str:
    return "; ".join(line for line in lines if line not in others) or "that is not given"
