"""The benchmark's rows and their targets, as data."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from attnkit.bench.contestants import DEFAULT_POLICY, OWN_KERNELS
from attnkit.bench.decode import Decode, MlaDecode
from attnkit.bench.dense import CallOverhead, Dense
from attnkit.bench.documents import Documents
from attnkit.bench.engines import Batch, Requests, SparseMla
from attnkit.bench.everyday import LAYERS, GrowingKeys
from attnkit.bench.functions import Functions
from attnkit.bench.host_time import Append, HostTime
from attnkit.bench.models import ContinuousBatching, Encoder, Llama
from attnkit.bench.preprocess import MlaPreprocess
from attnkit.bench.probes import FirstCall, Memory, NewLengths
from attnkit.bench.workload import Workload
from attnkit.errors import InputError


@dataclass(frozen=True)
class Row:
    """A workload and what is asked of attnkit on it."""

    workload: Workload
    peers: tuple[str, ...]
    """The target is a ratio to the fastest of these. With none, it is a limit on the figure."""
    target: float
    also: tuple[str, ...] = ()
    """Peers that race only for comparison."""


@dataclass(frozen=True)
class Group:
    """Rows that are selected and reported together."""

    title: str
    rows: tuple[Row, ...]
    mean_target: float | None = None
    subject: str = OWN_KERNELS
    """The contestant that the targets speak of."""
    each_backend: bool = True
    """Whether our backends also race one by one, unless the contestants are chosen."""
    on_cpu: bool = False
    compiles_ahead: bool = False
    """Whether the rows first run once side by side, so that their kernels compile together."""


def _forward_and_training(
    call: Dense, peer: str, forward: float, training: float, also: tuple[str, ...] = ()
) -> Iterator[Row]:
    yield Row(call, (peer,), forward, also)
    yield Row(replace(call, train=True), (peer,), training, also)


_DENSE_GRID = (
    Dense(4, 4096, 32, 32, 64),
    Dense(4, 4096, 32, 32, 64, causal=True),
    Dense(32, 512, 16, 16, 128, causal=True),
    Dense(8, 2048, 32, 8, 128, causal=True),
    Dense(2, 8192, 16, 16, 128),
    Dense(2, 8192, 32, 8, 128, causal=True),
    Dense(1, 32768, 16, 16, 128, causal=True),
    Dense(2, 8192, 16, 16, 192, 128, causal=True),
    Dense(2, 8192, 8, 8, 256),
    Dense(2, 8192, 8, 8, 256, causal=True),
)
_DECODE_GRID = (Decode(1, 131072), Decode(8, 8192), Decode(64, 4096), Decode(256, 1024))
_SMALL = Dense(1, 512, 8, 8, 128, causal=True)
_TRAINED = Dense(8, 2048, 12, 12, 64, causal=True, train=True)
_ON_CPU = Dense(1, 2048, 8, 8, 64, dtype="float32")
# Low enough to change random scores, so that the check notices a kernel that ignores it.
_SOFTCAP = 5.0


def _dense_row(call: Dense) -> Row:
    if call.train:
        return Row(call, ("flash-attn-4", "cudnn"), 1.03, ("fa2",))
    return Row(call, ("fa3", "flash-attn-4", "cudnn"), 1, ("fa2",))


def _by_default(title: str, *rows: Row, mean_target: float | None = None) -> Group:
    return Group(title, rows, mean_target, DEFAULT_POLICY, each_backend=False, compiles_ahead=True)


def _against_sdpa(target: float, *, train: bool = False, graph: bool = False) -> Iterator[Row]:
    return (Row(replace(layer, train=train, graph=graph), ("torch",), target) for layer in LAYERS)


# Half of what vLLM's paged kernel takes on an H200's host. Its append kernel is not raced.
_HOST_MICROSECONDS = 21.5
_EVERYDAY = {
    "everyday-forward": _by_default(
        "Everyday calls, eager forward", *_against_sdpa(0.97), mean_target=1.2
    ),
    "everyday-training": _by_default(
        "Everyday calls, eager training", *_against_sdpa(0.97, train=True), mean_target=1.15
    ),
    "everyday-graph-forward": _by_default(
        "Everyday calls, forward in a graph", *_against_sdpa(1, graph=True)
    ),
    "everyday-graph-training": _by_default(
        "Everyday calls, training in a graph", *_against_sdpa(1, train=True, graph=True)
    ),
    "everyday-decode": _by_default(
        "Eager decoding whose keys grow", Row(GrowingKeys(), ("torch", "fa2"), 0.97)
    ),
    "everyday-models": _by_default(
        "A whole training step under transformers",
        Row(Encoder("BERT-base", 32), ("torch",), 1),
        Row(Encoder("ViT-B", 64), ("torch",), 1),
    ),
    "everyday-host": _by_default(
        "The host's time for a serving call",
        Row(HostTime("paged_attention", Batch((Requests(8, 1, 512),))), ("vllm-fa3",), 2),
        Row(HostTime("mla_decode", MlaDecode(16, batch=8, length=512)), ("flashmla",), 2),
        Row(HostTime("append_kv", Append(8)), (), _HOST_MICROSECONDS),
    ),
    "everyday-triton": replace(
        _by_default(
            "The host's time for a Triton call",
            Row(HostTime("attention", _SMALL), ("own-native",), 0.67),
        ),
        subject="triton",
    ),
    "everyday-stalls": replace(
        _by_default(
            "Forty training steps of new lengths",
            Row(NewLengths(_TRAINED, first=True), (), 5),
            Row(NewLengths(_TRAINED), (), 50),
        ),
        compiles_ahead=False,
    ),
}
_FLEX = ("flex", "flex-fa4")
_SPARSE = (
    Functions(pattern="prefix"),
    Functions(length=128 * 128, pattern="neighbourhood"),
    Functions(length=32768, pattern="random"),
    Functions(length=131072, pattern="streaming"),
)
_TABLE = Functions(causal=True, table="fixed")
_OPTIONS = (Functions(causal=True, softcap=_SOFTCAP), Functions(causal=True, alibi=True))
_MILLION = Functions(length=2**20, heads=2, kv_heads=2, head_dim=64)


def _compiled_together(title: str, rows: Iterable[Row], mean_target: float | None = None) -> Group:
    return Group(title, tuple(rows), mean_target, each_backend=False, compiles_ahead=True)


def _both_passes(calls: Iterable[Dense], peers: tuple[str, ...], target: float) -> Iterator[Row]:
    return (Row(replace(call, train=t), peers, target) for call in calls for t in (False, True))


_FUNCTIONS = {
    "functions-blocks": _compiled_together(
        "The same BlockMask as FlexAttention",
        _both_passes((replace(call, as_blocks=True) for call in _SPARSE), _FLEX, 1.05),
        mean_target=1.2,
    ),
    "functions-table": _compiled_together(
        "A table of biases",
        (
            *_both_passes([_TABLE], ("flex",), 3),
            Row(replace(_TABLE, table="learned", train=True), ("flex",), 2),
        ),
    ),
    "functions-bare": _compiled_together(
        "A bare mask function, finding its tiles included",
        _both_passes(_SPARSE, ("own-blocks",), 0.9),
    ),
    "functions-options": _compiled_together(
        "Softcap and ALiBi as functions", _both_passes(_OPTIONS, ("own-arguments",), 0.9)
    ),
    "functions-memory": Group(
        "Memory for a mask function over a million tokens",
        tuple(Row(Memory(replace(_MILLION, pattern=p)), (), 1024) for p in ("window", "chunks")),
        each_backend=False,
    ),
}


def _against_fa3(target: float, *requests: Requests, **model: Any) -> Row:
    return Row(Batch(requests, **model), ("vllm-fa3", "vllm-fa3-unsplit"), target)


_LONG_AMONG_SHORT = Requests(119, 1, 200, 2000), Requests(1, 1, 100_000), Requests(1, 256, 2048)
_CHUNK_AMONG_DECODES = Requests(64, 1, 500, 4000), Requests(1, 2048, 6144)
_PROMPT, _CHUNK = Requests(1, 8192, 8192), Requests(1, 2048, 30_000)
_GPT_OSS: dict[str, Any] = {"heads": 64, "head_dim": 64}
_GEMMA: dict[str, Any] = {"heads": 16, "head_dim": 256}
_QWEN: dict[str, Any] = {"heads": 28, "kv_heads": 4}
_ENGINE_BATCHES = (
    _against_fa3(1, *_LONG_AMONG_SHORT),
    _against_fa3(0.97, *_CHUNK_AMONG_DECODES, **_QWEN),
    _against_fa3(1, Requests(64, 4, 1000, 4000), heads=64),
    _against_fa3(1, _CHUNK, fp8="pages"),
    _against_fa3(1, _CHUNK, fp8="pages and queries"),
    _against_fa3(1.08, _PROMPT),
    _against_fa3(1.08, _PROMPT, **_GPT_OSS),
    _against_fa3(1.08, _PROMPT, **_GPT_OSS, window=128, sinks=True),
    _against_fa3(0.97, Requests(1, 4096, 4096), **_GEMMA, window=1024),
    _against_fa3(0.97, Requests(16, 512, 512)),
    _against_fa3(1, Requests(1, 1, 4096)),
    _against_fa3(1, Requests(32, 1, 200, 8000), heads=8, kv_heads=1),
    _against_fa3(0.97, Requests(64, 1, 4096)),
    _against_fa3(0.97, Requests(256, 1, 200, 2000)),
    _against_fa3(0.97, Requests(128, 1, 500, 8000), fp8="pages and queries"),
    _against_fa3(0.97, Requests(128, 1, 500, 4000), **_GPT_OSS, window=128, sinks=True),
    _against_fa3(0.97, Requests(32, 1, 2000, 8000), **_GEMMA, window=4096, softcap=_SOFTCAP),
    _against_fa3(0.97, Requests(64, 1, 1000, 16_000), heads=64, kv_heads=4),
    _against_fa3(0.97, Requests(32, 1, 200, 4000), kv_heads=32, head_dim=96),
    Row(MlaDecode(128, batch=64, compute_bound=True), ("flashmla",), 1),
    Row(MlaDecode(16, tokens=2), ("flashmla",), 0.97),
    Row(SparseMla(1024, 2048, 32768), ("flashmla",), 1.05),
    Row(SparseMla(128, 2048, 262144, token_bytes=656), ("flashmla",), 1),
    Row(SparseMla(128, 1024, 262144, heads=64, token_bytes=584), ("flashmla",), 1),
)
_WIDE_HEADS = Batch((Requests(64, 1, 4096),), heads=16, kv_heads=2, head_dim=512)
_ENGINES = {
    "engines": _compiled_together("What an engine sends", _ENGINE_BATCHES, mean_target=1.12),
    "engines-own": _compiled_together(
        "What an engine sends, against attnkit itself",
        (
            Row(Batch(_LONG_AMONG_SHORT), ("own-split",), 1),
            Row(Batch(_CHUNK_AMONG_DECODES, **_QWEN), ("own-split",), 1),
            # Its 1 GiB of pages at 3.8 TB/s, which is for an H200.
            Row(_WIDE_HEADS, (), 283),
        ),
    ),
}
SUITES = {"everyday": list(_EVERYDAY), "functions": list(_FUNCTIONS)}
"""Names for several groups at once."""

GROUPS = {
    "forward": Group("Dense forward", tuple(map(_dense_row, _DENSE_GRID)), mean_target=1.0),
    "training": Group(
        "Dense training step",
        tuple(_dense_row(replace(call, train=True)) for call in _DENSE_GRID),
        mean_target=1.12,
    ),
    "training-other": Group(
        "Odd lengths, deterministic training and short documents",
        (
            _dense_row(Dense(2, 5003, 28, 4, causal=True, train=True)),
            Row(Dense(causal=True, train=True, deterministic=True), ("flash-attn-4",), 1.05),
            Row(Documents(), ("fa3", "flash-attn-4"), 1.4),
            Row(Documents(train=True), ("flash-attn-4",), 1.8),
        ),
        each_backend=False,
    ),
    "masks": Group(
        "Mask tensors",
        (
            *_forward_and_training(Dense(mask="documents"), "flex", 1.5, 1.3, ("cudnn",)),
            *_forward_and_training(Dense(mask="causal"), "own-causal", 0.9, 0.9),
            *_forward_and_training(Dense(mask="padding"), "own-varlen", 0.9, 0.9),
        ),
    ),
    "features": Group(
        "Window, softcap, ALiBi and head dim 512",
        (
            *_forward_and_training(Dense(causal=True, window=1024, softcap=_SOFTCAP), "flex", 2, 2),
            *_forward_and_training(Dense(causal=True, alibi=True), "flex", 1.5, 1.2),
            *_forward_and_training(Dense(2, 4096, 8, 8, 512, causal=True), "efficient", 2.5, 3),
        ),
    ),
    "fp8": Group(
        "FP8 forward",
        (Row(Dense(heads=16, kv_heads=16, dtype="float8_e4m3fn"), ("fa3",), 1.1, ("own-bf16",)),),
    ),
    "decode": Group(
        "Paged decode",
        (
            *(Row(call, ("cudnn",), 0.95, ("fa3",)) for call in _DECODE_GRID),
            *(Row(replace(call, fp8=True), ("own-bf16",), 1.6) for call in _DECODE_GRID),
            Row(Decode(128, 512, longest=65536), ("own-even",), 0.85),
        ),
    ),
    "mla": Group(
        "MLA",
        (
            Row(MlaDecode(16), ("cudnn",), 0.85, ("matmuls",)),
            Row(MlaDecode(128, tokens=2, compute_bound=True), ("cublas",), 0.75, ("matmuls",)),
            Row(MlaPreprocess(), ("torch",), 2),
        ),
    ),
    "overhead": Group(
        "Time per eager call",
        (Row(CallOverhead(1, 16, 4, 4, 64, causal=True), ("torch",), 1, ("fa3",)),),
    ),
    "first-call": Group(
        "First call of a new variant",
        (Row(FirstCall(_SMALL), (), 5), Row(FirstCall(_SMALL, cached=True), (), 0.3)),
        each_backend=False,
    ),
    "memory": Group(
        "Memory beyond inputs and outputs",
        (
            Row(Memory(Dense(1, 12800, 8, 2, causal=True, train=True), "growth"), (), 11),
            # A bit for each entry, and a tenth more for the tiles' own records.
            Row(Memory(Dense(mask="documents"), "mask"), (), 1.1),
        ),
    ),
    "cpu": Group(
        "CPU",
        (
            Row(_ON_CPU, ("torch",), 0.95),
            Row(replace(_ON_CPU, causal=True), ("torch",), 0.95),
            Row(
                Memory(replace(_ON_CPU, length=16384, causal=True, window=1024, softcap=_SOFTCAP)),
                (),
                500,
            ),
        ),
        subject=DEFAULT_POLICY,
        each_backend=False,
        on_cpu=True,
    ),
    "transformers": Group(
        "A four-layer Llama under transformers",
        (
            Row(Llama((8192, 5000)), ("torch",), 1.25),
            Row(Llama((8192, 8192)), ("torch",), 1),
            Row(Llama((512,), new_tokens=32), ("torch",), 1),
            Row(ContinuousBatching(64, 1024, new_tokens=64), ("torch",), 1),
        ),
        each_backend=False,
    ),
    **_EVERYDAY,
    **_FUNCTIONS,
    **_ENGINES,
}

_SIZE = r"([1-9]\d*)"
_SHAPE = re.compile(rf"{_SIZE}x{_SIZE}x{_SIZE}(?:/{_SIZE})?x{_SIZE}(?:/{_SIZE})?")
_SHAPE_WORDS: dict[str, dict[str, Any]] = {
    "causal": {"causal": True},
    "train": {"train": True},
    "float16": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "float32": {"dtype": "float32"},
}


def group_of_shapes(texts: tuple[str, ...]) -> Group:
    """Dense rows from texts such as `2x5003x32/8x128,causal,train,float16`."""
    return Group("Chosen shapes", tuple(_dense_row(_parse_shape(text)) for text in texts))


def _parse_shape(text: str) -> Dense:
    sizes, *words = (part.strip() for part in text.split(","))
    match = _SHAPE.fullmatch(sizes)
    if match is None or not set(words) <= set(_SHAPE_WORDS):
        raise InputError(
            f"shape is {text!r}; it must be BxLxH[/Hk]xD[/Dv], then any of "
            f"{', '.join(_SHAPE_WORDS)} after commas"
        )
    batch, length, heads, kv_heads, head_dim, value_dim = map(int, match.groups("0"))
    call = Dense(batch, length, heads, kv_heads or heads, head_dim, value_dim or None)
    if heads % call.kv_heads:
        raise InputError(f"shape is {text!r}; its KV heads must divide its {heads} heads")
    for word in words:
        call = replace(call, **_SHAPE_WORDS[word])
    return call
