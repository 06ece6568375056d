"""examples/serve.py, and the examples in docs/serving.md."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from attnkit.testing import oracle
from tests.ops.support import DEVICE, ON_GPU

PATH = str(Path(__file__).parents[2] / "examples" / "serve.py")
serve = SimpleNamespace(**runpy.run_path(PATH))


@torch.inference_mode()
def test_each_answer_is_what_the_model_gives_without_a_cache():
    torch.manual_seed(0)
    model = serve.Model().to(DEVICE, torch.float16 if ON_GPU else torch.float32)
    engine, requests = serve.Engine(model, seats=3, pages=14, longest=128), serve.random_requests(7)
    engine.cache.fill_(float("nan"))
    steps = engine.serve(requests)
    assert max(r.wanted for r in requests) < steps < sum(r.wanted for r in requests)
    assert sorted(engine.free) == list(range(14))
    for request in requests:
        tokens = torch.tensor(request.prompt + request.answer[:-1], device=DEVICE)
        angles = serve.angles_at(torch.arange(len(tokens), device=DEVICE))

        def attend(layer, q, k, v, angles=angles):
            qkv = serve.rotate(q, *angles)[None], serve.rotate(k, *angles)[None], v[None]
            return oracle(*qkv, causal=True, layout="blhd")[0][0].to(q.dtype)

        logits = model(tokens, attend)[-request.wanted :].float()
        chosen = logits[range(request.wanted), request.answer]
        # Rounding may decide between two tokens that are all but tied.
        assert (logits.amax(1) - chosen).max() <= (0.05 if ON_GPU else 1e-4)


def test_a_request_that_can_never_fit_is_an_error():
    with torch.inference_mode(), pytest.raises(ValueError, match="32 tokens"):
        serve.Engine(serve.Model(), seats=1, pages=2, longest=64).serve([serve.Request([1], 40)])


def test_the_script_runs(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [PATH, "--requests", "3"])
    runpy.run_path(PATH, run_name="__main__")
    assert capsys.readouterr().out.startswith("3 requests")
