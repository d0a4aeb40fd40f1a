"""Where the standings' picture puts its marks. The axis is logarithmic, so twice and half as fast are equally far."""

import math
from collections.abc import Callable, Sequence

from reports.results import Standing

LEAST_REACH = 1.25  # so that a gap of a percent does not fill the picture


def scale(standings: Sequence[Standing]) -> Callable[[float], float]:
    """From a ratio to its place on the track, in percent. A wild interval runs off the end, and flattens nothing."""
    logs = [math.log(ratio) for each in standings for row in each.rows for ratio in row.ratios]
    low, high = min(logs), max(logs)
    margin = max(0.2 * (high - low), (2 * math.log(LEAST_REACH) - (high - low)) / 2)
    low, high = low - margin, high + margin
    return lambda ratio: round(100 * (min(max(math.log(ratio or 1e-9), low), high) - low) / (high - low), 1)
