"""Rows that measure how long a call keeps the host, whatever the GPU then takes."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from typing_extensions import Self

import attnkit
from attnkit.bench.contestants import (
    OWN_KERNELS,
    DeclinedError,
    call_options,
    describe_choice,
    is_ours,
)
from attnkit.bench.timing import BRISK, Method, Pace
from attnkit.bench.workload import Entrants, Entry, Random, Workload, relative_error


@dataclass(frozen=True)
class HostTime(Workload):
    name: str
    call: Workload

    @property
    def label(self) -> str:
        return f"{self.name}: {self.call.label}"

    @property
    def unit(self) -> str:
        return "us"

    @property
    def method(self) -> Method:
        return "host"

    @property
    def pace(self) -> Pace:
        # The bursts are too short to fill the driver's queue. A full queue would make the host wait
        # for the GPU.
        return replace(BRISK, burst=0.002)

    def tiny(self) -> Self:
        return replace(self, call=self.call.tiny())

    def prepare(self, device: torch.device) -> Entrants:
        entrants = self.call.prepare(device)

        def entry(name: str) -> Entry | float:
            found = entrants(OWN_KERNELS if name == "own-native" else name)
            return replace(found, work=1) if isinstance(found, Entry) else found

        return entry


@dataclass(frozen=True)
class Append(Workload):
    """One new key and value for each sequence, with 8 heads of 128 on 16-token pages."""

    tokens: int

    @property
    def label(self) -> str:
        return f"{self.tokens} tokens"

    @property
    def unit(self) -> str:
        return "us"

    def tiny(self) -> Self:
        return self

    def prepare(self, device: torch.device) -> Entrants:
        random = Random(device)
        new = random.normal(2, self.tokens, 8, 128)
        pools = new.new_zeros(2, self.tokens, 16, 8, 128)
        slots = random.permutation(16 * self.tokens)[: self.tokens]
        arguments = (*new, *pools, slots)

        def entry(name: str) -> Entry:
            if not is_ours(name):
                raise DeclinedError("does not run this row")
            step = partial(attnkit.append_kv, *arguments, **call_options(name))

            def check() -> float:
                pools.zero_()
                step()
                return relative_error(pools.flatten(1, 2)[:, slots], new.double())

            note = describe_choice(*arguments, op="append", **call_options(name))
            return Entry(step=step, check=check, note=note)

        return entry
