"""How far a score can be trusted, and whether two differ by more than chance.

Each function takes the scores of single rows, from 0 to 1.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

ALPHA = 0.05


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """Wilson's for rows that are right or wrong, and Student's where they earn parts."""
    values = np.asarray(scores)
    count, mean = len(values), float(values.mean())
    if np.isin(values, (0, 1)).all() or np.ptp(values) == 0:
        z = float(special.ndtri(1 - ALPHA / 2))
        centre = (count * mean + z**2 / 2) / (count + z**2)
        margin = z * math.sqrt(count * mean * (1 - mean) + z**2 / 4) / (count + z**2)
    else:
        t = float(special.stdtrit(count - 1, 1 - ALPHA / 2))
        centre, margin = mean, t * float(values.std(ddof=1)) / math.sqrt(count)
    # Rounding may leave a perfect score just outside its interval.
    return min(max(centre - margin, 0.0), mean), max(min(centre + margin, 1.0), mean)


def paired_p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Two-sided. McNemar's exact test for rows that are right or wrong, else the paired t-test."""
    differences = np.subtract(first, second)
    changes = differences[differences != 0]
    if not changes.size:
        return 1.0
    if np.allclose(np.abs(changes), abs(changes[0])):
        rarer = min(np.sum(changes > 0), np.sum(changes < 0))
        return min(1.0, 2 * float(special.bdtr(rarer, changes.size, 0.5)))
    count = differences.size
    t = differences.mean() / (differences.std(ddof=1) / math.sqrt(count))
    # A few rows prove no more than if all had fallen one way, however alike their sizes.
    return max(2 * float(special.stdtr(count - 1, -abs(t))), 2.0 ** (1 - changes.size))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them all stays within `ALPHA`."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values)):
        highest = max(highest, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(highest, 1.0)
    return adjusted
