"""How a kernel tells the host of a bad offset, length, page or slot, with no wait for the GPU.

Each device has a note in pinned host memory, with one 64-bit word for each public call. A kernel
that meets a bad entry stores `encode(entry, row, column)` in its call's word. One plain store
cannot be torn, so any number of threads may report at once. The host reads the note before each
call. csrc/common/faults.h is the kernels' half.
"""

from enum import IntEnum

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from attnkit.dispatch.lasting import lasting_tensor
from attnkit.errors import InputError
from attnkit.policy.environment import settings

CALLS = (
    *("varlen_attention", "paged_attention", "mla_decode", "append_kv", "mla_preprocess"),
    *("flash_attn_with_kvcache", "rotary embedding", "attention"),
)
INDEX_BITS = 28
LARGEST_INDEX = 2**INDEX_BITS - 1


class Entry(IntEnum):
    """What was wrong. The row is the index in that tensor; a block table has a column too."""

    CU_SEQLENS_Q = 1
    CU_SEQLENS_K = 2
    KV_LENGTHS = 3
    KV_STARTS = 4
    BLOCK_TABLE = 5
    QQ_BIAS = 6
    """The row is the sequence that has too many queries."""
    SLOTS = 7
    CACHE_SEQLENS = 8
    ROTARY_TABLES = 9
    CACHE_BATCH_IDX = 10
    INDICES = 11
    """The row counts the tokens of all sequences, as for the next and for `INDEX_COUNTS`."""
    POSITION = 12
    MASK_INDEX = 13
    """The row and the column are those of the pair within its sequence, as for the next."""
    SCORE_INDEX = 14
    INDEX_COUNTS = 15


_OFFSETS = "must start at 0, never fall, and end within the tokens"
_OUTSIDE = "indexed outside a tensor, or divided an integer by zero, at row {row} and key {column}"
_MESSAGES = {
    Entry.CU_SEQLENS_Q: "cu_seqlens_q[{row}] was wrong: the offsets " + _OFFSETS,
    Entry.CU_SEQLENS_K: "cu_seqlens_k[{row}] was wrong: the offsets " + _OFFSETS,
    Entry.KV_LENGTHS: "kv_lengths[{row}] was negative, or more than the block table holds",
    Entry.KV_STARTS: "kv_starts[{row}] was negative, or past its kv_lengths",
    Entry.BLOCK_TABLE: "block_table[{row}, {column}] held keys and was not a page of the pool",
    Entry.QQ_BIAS: "qq_bias did not cover the queries of sequence {row}",
    Entry.SLOTS: "slots[{row}] was past the end of the pool, so that token was not stored",
    Entry.CACHE_SEQLENS: "cache_seqlens[{row}] was negative, or left no room for the new tokens",
    Entry.ROTARY_TABLES: "cache_seqlens[{row}] put a token past the end of the rotary tables",
    Entry.CACHE_BATCH_IDX: "cache_batch_idx[{row}] was not a row of the cache",
    Entry.INDICES: "indices[{row}, {column}] was past the end of the pool",
    Entry.INDEX_COUNTS: "index_counts[{row}] was negative, or more than a row of indices holds",
    Entry.POSITION: "the position of token {row} lay outside cos and sin",
    Entry.MASK_INDEX: "the mask function " + _OUTSIDE,
    Entry.SCORE_INDEX: "score_mod " + _OUTSIDE,
}


def encode(entry: Entry, row: Tensor, column: Tensor | None = None) -> Tensor:
    """The word for int64 indices. One that does not fit its bits is cut to `LARGEST_INDEX`."""
    word: Tensor = row.clamp(max=LARGEST_INDEX) * 2**INDEX_BITS + (entry << 2 * INDEX_BITS)
    return word if column is None else word + column.clamp(max=LARGEST_INDEX)


def encode_first(entry: Entry, bad: Tensor) -> Tensor:
    """The word for the first True of a bool vector or table, or 0 if there is none."""
    if not bad.numel():
        return bad.new_zeros((), dtype=torch.int64)
    found, index = bad.flatten().max(0)
    place = (index,) if bad.dim() == 1 else (index // bad.shape[1], index % bad.shape[1])
    return encode(entry, *place) * found


def checks_now(indices: Tensor) -> bool:
    """Whether the host reads indices before a call: on a GPU only if ATTNKIT_CHECK says so."""
    if not indices.is_cuda:
        return True
    return settings().check and not torch.cuda.is_current_stream_capturing()


def _describe(call: str, word: int) -> str:
    row, column = word >> INDEX_BITS & LARGEST_INDEX, word & LARGEST_INDEX
    return f"{call}: {_MESSAGES[Entry(word >> 2 * INDEX_BITS)].format(row=row, column=column)}"


class Note:
    """The host memory in which one device's kernels report bad indices: a word for each call.

    It is never freed, since a captured graph keeps its addresses.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with torch.inference_mode(False), _disable_current_modes():
            # Kernels write the first row. `report` copies the second from `_reported`.
            self._words = torch.zeros(
                (2, len(CALLS)), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
            )
            self._numbers = self._words.numpy()
        self._reported: Tensor | None = None
        self._read = self._numbers.data.tobytes
        self._clean = self._read()

    def word(self, call: str) -> Tensor:
        """The int64 in which kernels of this one of `CALLS` report. The GPU can use its address."""
        return self._words[0, CALLS.index(call)]

    def report(self, call: str, word: Tensor) -> None:
        """Reports for code made of torch operators. `word` is on the device, and 0 for no fault."""
        if self._reported is None:
            self._reported = lasting_tensor([0] * len(CALLS), torch.int64, self._device)
        own = self._reported[CALLS.index(call)]
        torch.maximum(own, word, out=own)
        self._words[1].copy_(self._reported, non_blocking=True)

    def raise_if_written(self) -> None:
        """Raises `InputError` for what kernels have reported so far, once. Never in a capture."""
        if self._read() == self._clean:
            return
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):
                if torch.cuda.is_current_stream_capturing():
                    return
        # Another thread may have taken the report meanwhile.
        if found := self._take():
            raise InputError(
                f"an earlier call on {self._device} was at fault. {found}. The rows concerned came "
                "out as NaN, or without the keys on which a mask function failed. ATTNKIT_CHECK=1 "
                "raises in the faulty call itself"
            )

    def raise_for_this_call(self) -> None:
        """Waits for the call that was just launched, and raises `InputError` if it reported."""
        self._wait()
        if self._read() != self._clean and (found := self._take()):
            raise InputError(found)

    def _take(self) -> str:
        """Describes what was reported, and clears the note."""
        # The faulty call may still be running, and would write the note again.
        self._wait()
        words = self._numbers.max(0).tolist()
        if self._reported is not None:
            with _disable_current_modes():
                self._reported.zero_()
            self._wait()
        self._numbers.fill(0)
        return "; ".join(_describe(*pair) for pair in zip(CALLS, words, strict=True) if pair[1])

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


notes: dict[torch.device, Note] = {}
"""The devices on which a call has had indices to check."""


def note_on(device: torch.device) -> Note:
    """The note of a tensor's device."""
    return notes.get(device) or notes.setdefault(device, Note(device))


def raise_noted(device: torch.device) -> None:
    """Raises `InputError` if an earlier call met a bad index. Every public call starts so."""
    if (note := notes.get(device)) is not None:
        note.raise_if_written()


def check(device: torch.device | str | int | None = None) -> None:
    """Waits for `device`, then raises `InputError` if a call there met a bad index.

    Each attnkit call reports the faults of earlier ones, so this is for a program's last call, and
    for programs that only replay graphs. `device` defaults to the current GPU, or else the CPU.
    """
    try:
        default = "cuda" if torch.cuda.is_available() else "cpu"
        place = torch.empty(0, device=default if device is None else device).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise InputError(f"device is {device!r}; it must be one that this machine has") from error
    if place.type == "cuda":
        with torch.cuda.device(place):
            if torch.cuda.is_current_stream_capturing():
                return
            torch.cuda.synchronize()
    raise_noted(place)
