import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnkit
from attnkit.distributed import ring_attention
from tests.distributed.ranks import LOOPBACK, run_rank
from tests.distributed.scenarios import FUNCTIONS, scenarios
from tests.distributed.support import tensors


def run_group(size, folder, backend="gloo"):
    """Runs the scenarios, and returns each rank's outcomes."""
    folder.mkdir(exist_ok=True)
    # The ranks fork from one process that has done the slow imports.
    torch.multiprocessing.set_forkserver_preload(["attnkit.api", "torch._dynamo", "pytest"])
    arguments = size, folder, backend
    torch.multiprocessing.start_processes(run_rank, arguments, size, start_method="forkserver")
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
    for outcomes in ranks:
        assert list(outcomes) == list(scenarios(backend, size))
        failures = [f"{name}: {o['failure']}" for name, o in outcomes.items() if "failure" in o]
        assert not failures, "\n".join(failures)
    return ranks


def test_two_and_four_ranks_match_one_process_and_four_need_less_memory(tmp_path):
    # One test, because starting the processes costs more than all the scenarios.
    groups = run_group(2, tmp_path / "two"), run_group(4, tmp_path / "four")
    for name in FUNCTIONS:
        two, four = (max(r[f"{name}, peak_bytes"]["value"] for r in ranks) for ranks in groups)
        assert four < 0.65 * two, (name, two, four)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4])
def test_nccl_ranks_match_one_process(size, tmp_path):
    run_group(size, tmp_path, "nccl")


def test_a_missing_process_group_is_named():
    with pytest.raises(attnkit.InputError, match="init_process_group"):
        ring_attention(*tensors())


def test_the_example_runs_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "long_context.py"
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [sys.executable, *launch, *meeting, example, "--tokens=128", "--steps=3", "--compare"],
        env=os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    losses = [line.split() for line in done.stdout.splitlines() if line.startswith("step")]
    assert len(losses) == 3
    for words in losses:
        assert float(words[3]) == pytest.approx(float(words[-1]), abs=1e-3)
    assert float(losses[-1][3]) < float(losses[0][3])
