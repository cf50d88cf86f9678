"""The roofline: the least time that a step can take on this machine as measured, and on any CPU."""

import math
import os
from dataclasses import dataclass

from layerbench.harness.records.case import Case
from layerbench.harness.work import Cost
from layerbench.impls.dtypes import ITEM_BYTES

CORE_FLOP_S = {8: 1e12, 4: 1e12, 2: 2e13}
"""By a value's bytes, over twice what any CPU core does. Matrix units make the 16-bit types the faster."""
SIZES = tuple(1 << power for power in (20, 22, 24, 26, 28, 30))
"""The bytes at which bandwidth is measured."""
WIDE_MARGIN = 6.0
"""No honest step beats the measured matrix rate by this much. A better library may double it, and on a GPU fp32 that
is emulated on tensor cores may reach five times cuBLAS's rate."""


@dataclass(frozen=True)
class Bandwidth:
    """Bytes read and written in a second, going round and round `size` of them."""

    size: int
    bytes_s: float


@dataclass(frozen=True)
class Roofline:
    """What a device was measured to do in one type. `bandwidths` run from a size that its caches hold to one beyond.

    `burst_flop_s` is one CPU core's rate on a very short product, times the cores. Unlike `flop_s`, it is not lowered
    by other programs or by a limit on BLAS's threads.
    """

    flop_s: float
    bandwidths: list[Bandwidth]
    burst_flop_s: float = 0.0

    def bytes_s(self, size: int, cold: bool = False) -> float:
        """The best rate that data of this size can hope for."""
        start = len(self.bandwidths) if cold else sum(one.size <= size for one in self.bandwidths)
        return max(one.bytes_s for one in self.bandwidths[max(0, start - 1) :])


def floor_ms(cost: Cost, roofline: Roofline, cold: bool = False) -> float:
    """The time that the step's arithmetic or its traffic takes at the measured rates, whichever is longer."""
    arithmetic_s = (cost.flop - cost.padding_flop) / roofline.flop_s
    return 1e3 * max(arithmetic_s, cost.traffic_bytes / roofline.bytes_s(cost.traffic_bytes, cold))


def bandwidth_sizes(case: Case) -> tuple[int, ...]:
    """Those that the case's roofline needs. On a CPU the two largest take seconds, and are no faster than the rest."""
    if not (traffic := case.work().cost().traffic_bytes):
        return ()
    return SIZES[:-2] if case.device == "cpu" and traffic < SIZES[-2] and not case.timing.cold_cache else SIZES


def too_fast(case: Case, median_ms: float, roofline: Roofline | None) -> str | None:
    """Why a step this short cannot have done the case's arithmetic, if it cannot."""
    ceilings = [WIDE_MARGIN * max(roofline.flop_s, roofline.burst_flop_s)] if roofline else []
    if case.device == "cpu":
        ceilings.append(len(os.sched_getaffinity(0)) * CORE_FLOP_S[ITEM_BYTES[case.dtype]])
    flop_s = 1e3 * case.work().cost().least_flop / median_ms
    if flop_s <= min(ceilings, default=math.inf):
        return None
    return (
        f"less time than this {case.device.upper()} needs for its arithmetic: "
        f"{median_ms:.3g} ms would be {flop_s / 1e12:.3g} TFLOP/s"
    )
