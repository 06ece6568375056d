"""Compiles what the default policy would launch on an NVIDIA card, without one."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

from attnkit.backends.cuda import backend, runtime
from attnkit.backends.cuda.chips import target_of
from attnkit.backends.cuda.compiler import compile_program
from attnkit.dispatch.decision import decide
from attnkit.dispatch.device import describe_device
from attnkit.dispatch.problem import Problem

_checked = set()


def hopper_problem(op, head_dim=128, value_dim=None, features="", dtype="bfloat16", **sizes):
    fields = {"batch": 2, "heads": 32, "kv_heads": 32, "q_len": 8192, "kv_len": 8192}
    return Problem(
        op=op,
        device=describe_device("sm90"),
        dtype=dtype,
        head_dim=head_dim,
        value_dim=value_dim or head_dim,
        features=frozenset(features.split()),
        **{"kv_dtype": dtype, **fields, **sizes},
    )


def on_chip(arch, problem):
    return replace(problem, device=describe_device(arch))


def programs(problem, **steering):
    """The programs of the plan for `problem`, not yet compiled."""
    knobs = decide(problem, backend="cuda", **steering).knobs
    in_order = partial(ThreadPoolExecutor, 1)
    with (
        mock.patch.object(runtime, "cubin") as cubin,
        mock.patch.object(runtime, "ThreadPoolExecutor", in_order),
    ):
        kernel = backend.kernel(problem, knobs)
        if problem.op == "backward" and problem.q_len == 1:
            kernel.compile_ahead()
    return [call.args[0] for call in cubin.call_args_list]


def faults(program):
    """What in the assembler's report would make the program slow."""
    log = compile_program(program)[1]
    frames = re.findall(r"(\d+) bytes stack frame", log)
    assert frames, log
    found = [f"{size} bytes of spills or local arrays" for size in frames if int(size)]
    return found + [line for line in log.splitlines() if re.search("C75|[Ww]arning", line)]


def assert_compiles_cleanly(problem, **steering):
    found = programs(problem, **steering)
    assert found
    for program in found:
        assert program.target == target_of(problem.device)
        if (key := (program.source(), program.target)) not in _checked:
            assert faults(program) == [], program.constants
            _checked.add(key)
