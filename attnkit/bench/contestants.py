"""Who can race: attnkit under some choice of policy, backend and knobs, and its peers."""

from functools import cache
from importlib.resources import files
from typing import Any

import attnkit
from attnkit.errors import InputError

PEERS = {
    "cudnn": "cuDNN",
    "fa2": "FA2",
    "fa3": "FA3",
    "flash-attn-4": "FA4",
    "vllm-fa3": "vLLM's FA3",
    "vllm-fa3-unsplit": "vLLM's FA3, unsplit",
    "flashmla": "FlashMLA",
    "efficient": "memory-efficient",
    "flex": "FlexAttention",
    "flex-fa4": "FlexAttention on FA4",
    "torch": "PyTorch",
    "matmuls": "two matmuls",
    "cublas": "cuBLAS",
    "own-causal": "own causal",
    "own-varlen": "own varlen",
    "own-bf16": "own bfloat16",
    "own-even": "own even batch",
    "own-split": "own two calls",
    "own-native": "own native",
    "own-blocks": "own BlockMask",
    "own-arguments": "own arguments",
}
"""Each peer's name on the command line and in tables. `own-` ones are attnkit on an easier call."""

OWN_KERNELS = "attnkit"
"""The default policy with `sdpa` avoided: the contestant that the targets speak of."""
DEFAULT_POLICY = "default"


class DeclinedError(Exception):
    """The contestant cannot run this row, or is not installed."""


def is_ours(name: str) -> bool:
    return name not in PEERS


def call_options(name: str) -> dict[str, Any]:
    """The arguments that make a public call run as `WHO` or `WHO:KNOB=VALUE:KNOB=VALUE` says."""
    who, *settings = name.split(":")
    options: dict[str, Any] = {}
    if who == OWN_KERNELS or who.startswith("own-"):
        options["policy"] = _own_kernels()
    elif who != DEFAULT_POLICY:
        options["backend"] = who
    if settings:
        options["knobs"] = dict(_knob(setting) for setting in settings)
    return options


def check_name(name: str) -> None:
    """Raise `InputError` unless `name` is a contestant."""
    ours = [OWN_KERNELS, DEFAULT_POLICY, *(entry.name for entry in attnkit.list_backends())]
    if name not in PEERS and name.partition(":")[0] not in ours:
        raise InputError(f"contestant is {name!r}; it must be one of {', '.join([*ours, *PEERS])}")
    call_options(name)


def describe_choice(*args: Any, **kwargs: Any) -> str:
    """The backend and knobs that `attnkit.explain` gives for these arguments, in one line."""
    decision = attnkit.explain(*args, **kwargs)
    knobs = (f"{knob}={value}" for knob, value in decision.knobs.items())
    return " ".join([str(decision.backend), *knobs])


@cache
def _own_kernels() -> Any:
    return attnkit.load_policy(str(files("attnkit.bench") / "own_kernels.yaml"))


def _knob(setting: str) -> tuple[str, int | bool | str]:
    knob, _, value = setting.partition("=")
    if not knob or not value:
        raise InputError(f"a contestant's knob is {setting!r}; it must look like block_m=128")
    if value.isdecimal():
        return knob, int(value)
    return knob, {"true": True, "false": False}.get(value.lower(), value)
