"""`attnkit demo`."""

from collections.abc import Callable

from attnkit.cli.explain import print_decision
from attnkit.cli.output import AsJson, duration, print_json, print_line, print_table
from attnkit.errors import KernelError

_DOCUMENTS = 7
# Batch, heads, tokens and head dim.
_GPU_SHAPE, _CPU_SHAPE, _EMULATED_SHAPE = (2, 16, 4096, 128), (1, 8, 1024, 64), (1, 1, 150, 64)


def demo(as_json: AsJson = False) -> None:
    """Run a masked call here: who ran it, its error, its speed."""
    import torch
    from torch.nn.functional import scaled_dot_product_attention as sdpa

    import attnkit
    from attnkit.bench.timing import race
    from attnkit.dispatch.planner import device_of
    from attnkit.dispatch.steering import best_device
    from attnkit.testing import AccuracyError, assert_accurate, oracle

    device = best_device()
    on_gpu, emulated = device.type == "cuda", device_of(device).emulated
    shape = _GPU_SHAPE if on_gpu else _EMULATED_SHAPE if emulated else _CPU_SHAPE
    dtype = torch.float16 if on_gpu or emulated else torch.float32
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(shape, generator=generator).to(device, dtype) for _ in "qkv")
    position = torch.arange(shape[2], device=device)
    document = position * _DOCUMENTS // shape[2]
    mask = (document[:, None] == document) & (position[:, None] >= position)

    out = attnkit.attention(q, k, v, mask=mask)
    decision = attnkit.explain(q, k, v, mask=mask)
    last_head = q[-1:, -1:], k[-1:, -1:], v[-1:, -1:]
    exact, _ = oracle(*last_head, mask=mask)
    try:
        plain, _ = oracle(*last_head, mask=mask, dtype=dtype)
        share = assert_accurate(out[-1:, -1:], exact, plain)
    except AccuracyError as error:
        raise KernelError(f"{decision.backend} is wrong here: {error}") from None

    steps: dict[str, Callable[[], torch.Tensor]] = {
        "attnkit": lambda: attnkit.attention(q, k, v, mask=mask),
        "sdpa": lambda: sdpa(q, k, v, attn_mask=mask),
    }
    errors = {name: float((step()[-1:, -1:] - exact).abs().max()) for name, step in steps.items()}
    seconds = {}
    for name, timing in race(steps, device, rounds=1 if emulated else 5).items():
        if isinstance(timing, Exception):
            raise KernelError(f"timing {name} failed: {timing}")
        seconds[name] = timing.seconds

    if as_json:
        print_json(decision.as_dict() | {"shape": shape, "error": errors, "seconds": seconds})
        return
    print_line(f"attnkit.attention(q, k, v, mask=mask), on {_DOCUMENTS} packed causal documents")
    print_line()
    print_decision(decision)
    print_line()
    labels = {"attnkit": f"attnkit ({decision.backend})", "sdpa": "torch's SDPA"}
    speeds = {name: f"{seconds['sdpa'] / seconds[name]:.2f}x" for name in steps}
    rows = [(labels[n], duration(seconds[n]), speeds[n], f"{errors[n]:.1e}") for n in steps]
    print_table(("", "time", "speed", "largest error"), rows)
    print_line()
    print_line(f"Against the float64 oracle, on the last head: {share:.0%} of the allowed error.")
