"""What each rank of a test group runs. A scenario passes by returning."""

from functools import partial
from itertools import product

from attnkit.distributed import ring_attention, ulysses_attention
from tests.distributed.costs import (
    causal_work_is_even_and_transfers_overlap_it,
    peak_bytes,
    steps_without_work_send_nothing,
)
from tests.distributed.errors import (
    bad_documents_are_an_error_everywhere,
    disagreement_is_an_error_everywhere,
)
from tests.distributed.results import (
    a_table_alone_may_need_a_gradient,
    documents_match_a_mask,
    dropout_is_the_same_in_both_passes,
    functions_get_the_whole_calls_indices,
    masks_follow_their_heads,
    rows_hidden_by_a_number_give_the_mean_of_their_values,
    shards_round_trip,
    subgroups_work_alone,
)
from tests.distributed.support import CALLS, matches
from tests.distributed.under_torch import (
    checkpointing_and_autocast,
    dtensors_match_one_process,
    runs_inside_a_compiled_function,
    selective_checkpointing,
    shards_round_trip_when_compiled,
    takes_opaque_tensors,
    ulysses_compiles_to_one_graph,
)

FUNCTIONS = {"ring": ring_attention, "ulysses": ulysses_attention}


def alone(*checks):
    return {check.__name__: check for check in checks}


def for_both(*checks):
    pairs = product(FUNCTIONS.items(), checks)
    return {
        f"{name}, {check.__name__}": partial(check, function) for (name, function), check in pairs
    }


_ANYWHERE = {
    f"{name}, {label}": partial(matches, function, **call)
    for (name, function), (label, call) in product(FUNCTIONS.items(), CALLS.items())
} | for_both(
    dropout_is_the_same_in_both_passes,
    documents_match_a_mask,
    functions_get_the_whole_calls_indices,
    rows_hidden_by_a_number_give_the_mean_of_their_values,
    bad_documents_are_an_error_everywhere,
    takes_opaque_tensors,
    runs_inside_a_compiled_function,
    disagreement_is_an_error_everywhere,
)
_ANYWHERE |= alone(steps_without_work_send_nothing)
_ANYWHERE |= alone(ulysses_compiles_to_one_graph, shards_round_trip_when_compiled)
_ON_A_CPU = for_both(checkpointing_and_autocast, subgroups_work_alone, peak_bytes) | alone(
    masks_follow_their_heads, shards_round_trip, causal_work_is_even_and_transfers_overlap_it
)
_ON_A_CPU |= for_both(selective_checkpointing, a_table_alone_may_need_a_gradient) | alone(
    dtensors_match_one_process
)
# Each rank pays for torch's compiler, and what it traces does not depend on their number.
_COMPILED = for_both(runs_inside_a_compiled_function, selective_checkpointing) | alone(
    ulysses_compiles_to_one_graph, shards_round_trip_when_compiled
)


def scenarios(backend, size):
    if backend == "nccl":
        return _ANYWHERE
    every = _ANYWHERE | _ON_A_CPU
    return {name: run for name, run in every.items() if size == 2 or name not in _COMPILED}
