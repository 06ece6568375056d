"""The host's half of csrc/common/scores.h."""

import math

LOG2_E = math.log2(math.e)


def score_scale(
    scale: float, softcap: float | None, base2: bool
) -> tuple[float, float, float, float]:
    """The fields of `ScoreScale`: inner, outer, unit and natural."""
    inner = scale / softcap if softcap else 1.0
    outer = (softcap or scale) * LOG2_E
    return (inner, outer, 1.0, LOG2_E) if base2 else (inner, 1.0, outer, LOG2_E / outer)
