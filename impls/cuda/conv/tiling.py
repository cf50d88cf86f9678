"""How a product is divided among blocks and warps, from its sizes and the device's limits."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

from layerbench.impls.cuda.chip import Chip
from layerbench.impls.cuda.conv.work import Sizes
from layerbench.impls.dtypes import ITEM_BYTES, DType
from layerbench.impls.rounding import divide_up, next_power_of_two, round_up

Version = Literal["naive", "tiled", "tensor_core"]
VERSIONS: tuple[Version, ...] = get_args(Version)
NAIVE_THREADS = 256
LONGEST_CHAIN = 4096
"""No thread adds more terms one after another, so that float32 sums keep their digits."""
LEAST_STEPS = 2
"""Along k, for a block that shares a sum with others."""
RESIDENT_THREADS = 512
"""For each multiprocessor, so that some multiply while others wait. It leaves a thread 128 registers."""
MAX_SUMS = 32
"""A thread that keeps more sums than this needs more registers."""
MAX_SPLITS = 65535
MAX_LOADS = 16
"""Of one operand in one step, for each thread."""


def _power_of_two(n: int, least: int, most: int) -> int:
    return min(max(next_power_of_two(n), least), most)


@dataclass(frozen=True)
class ConvTiling:
    """A block's tile is m × n, and takes k terms at a step. Each of `splits` blocks takes `share` terms in all.

    The compiler is to leave registers for `resident` blocks on a multiprocessor. Loads run `ahead` steps early.
    """

    version: Version
    m: int
    n: int
    k: int
    warps_m: int = 1
    warps_n: int = 1
    warps_k: int = 1
    patch: int = 4
    splits: int = 1
    share: int = 0
    resident: int = 1
    ahead: int = 1

    @property
    def threads(self) -> int:
        if self.version == "tensor_core":
            return 32 * self.warps_m * self.warps_n * self.warps_k
        return NAIVE_THREADS if self.version == "naive" else self.m * self.n // self.patch**2 * self.warps_k

    def blocks(self, sizes: Sizes) -> int:
        """For one group and one split."""
        rows = sizes.m // sizes.pooled_rows
        if self.version == "naive":
            return divide_up(rows * sizes.n, NAIVE_THREADS)
        return divide_up(rows, self.m // sizes.pooled_rows) * divide_up(sizes.n, self.n)

    def shared_bytes(self, sizes: Sizes, dtype: DType) -> int:
        """As tiles.cuh has it."""
        if self.version == "naive":
            return 0
        item = ITEM_BYTES[dtype]
        stage = sum(
            rows * (self.k * item + 16) if along_k else self.k * (rows + 8) * item
            for rows, along_k in ((self.m, sizes.left_along_k), (self.n, sizes.right_along_k))
        )
        return max((1 + (self.share > self.k)) * stage, self.warps_k * self.m * (self.n + 8) * max(item, 4))

    def split(self, sizes: Sizes, splits: int) -> "ConvTiling":
        """Into about that many shares, none of them empty."""
        share = divide_up(divide_up(sizes.k, self.k), min(max(splits, 1), MAX_SPLITS)) * self.k
        return replace(self, splits=divide_up(sizes.k, share), share=share)


def _with_tile(version: Version, sizes: Sizes, dtype: DType, m: int, n: int, least_threads: int = 128) -> ConvTiling:
    """A tile too small for `least_threads` has its warps split the sum along k."""
    item, terms = ITEM_BYTES[dtype], _power_of_two(sizes.k, 1, 1024)
    if version == "tensor_core":
        step, depth = 32 // item, 128 // item
        tiling = ConvTiling(version, m, n, step, 2 if m == n == 128 else max(m // 32, 1), max(n // 32, 1))
    else:
        step, depth = 2 if item == 8 else 4, 16
        tiling = ConvTiling(version, m, n, step, patch=8 if m * n > 64 * 64 and item < 8 else 4)
    warps_k = max(min(least_threads // tiling.threads, terms // step), divide_up(32, tiling.threads))
    least_k = max(step * warps_k, 16 // item)
    tiling = replace(tiling, warps_k=warps_k, k=max(min(max(depth, 2 * step * warps_k), terms), least_k))
    runs = max(m // sizes.left_run, n // sizes.right_run)
    while tiling.k > least_k and runs * tiling.k > MAX_LOADS * tiling.threads:
        tiling = replace(tiling, k=tiling.k // 2)
    threads = RESIDENT_THREADS if m * n * warps_k <= MAX_SUMS * tiling.threads else RESIDENT_THREADS // 2
    return replace(tiling, resident=max(threads // tiling.threads, 1)).split(sizes, 1)


def _edge(size: int, most: int) -> int:
    """The largest tile edge that does not pad much more than half of it would."""
    edge = _power_of_two(size, 16, most)
    padded, finer = round_up(size, edge), round_up(size, edge // 2)
    return edge // 2 if edge > 64 and padded > 1.15 * finer else edge


def choose_tiling(version: Version, sizes: Sizes, dtype: DType, chip: Chip) -> ConvTiling:
    """Tiles shrink, and then sums are split, until there are blocks enough."""
    may_split = sizes.pooled_rows == 1
    if version == "naive":
        return ConvTiling(version, 1, 1, 1).split(sizes, divide_up(sizes.k, LONGEST_CHAIN) if may_split else 1)
    most = 64 if dtype == "fp64" else 128
    n = _edge(sizes.n, most)
    # A narrow tile is mostly loading, which fewer rows for each thread hide better.
    m = _edge(sizes.m, 64 if n <= 32 and sizes.k > 64 else most)
    while True:
        tiling = _with_tile(version, sizes, dtype, m, n)
        blocks = tiling.blocks(sizes) * sizes.groups
        most_splits = max(sizes.k // (LEAST_STEPS * tiling.k), 1) if may_split else 1
        # Splitting costs a second kernel and a trip through memory, which only a long sum repays.
        enough = blocks * (most_splits if most_splits >= 16 else 1) >= chip.multiprocessors
        fits = replace(tiling, share=sizes.k).shared_bytes(sizes, dtype) <= chip.shared_bytes
        if (enough and fits) or max(m, n) <= 32:
            break
        m, n = (m // 2, n) if m >= n else (m, n // 2)
    underfilled = blocks < chip.multiprocessors and most_splits > 4
    wanted = tiling.resident * chip.multiprocessors // blocks if underfilled else 1
    chains = divide_up(sizes.k, LONGEST_CHAIN * tiling.warps_k) if dtype == "fp32" and may_split else 1
    return tiling.split(sizes, max(min(wanted, most_splits), chains))


def for_latency(tiling: ConvTiling, sizes: Sizes, dtype: DType, chip: Chip) -> ConvTiling:
    """With a block or two on each multiprocessor, a step along k is mostly a wait for its loads.

    Twice the warps then take steps of twice the depth, and a block that is alone loads two steps ahead.
    """
    resident = divide_up(tiling.blocks(sizes) * sizes.groups, chip.multiprocessors)
    if tiling.version != "tensor_core" or tiling.splits > 1 or resident > 2 or sizes.k <= tiling.k:
        return tiling
    deeper = _with_tile(tiling.version, sizes, dtype, tiling.m, tiling.n, 256)
    # Two blocks hide enough of each other's waits that padding the sum to the deeper step would cost more.
    if resident * deeper.shared_bytes(sizes, dtype) > chip.shared_bytes or (resident == 2 and sizes.k % deeper.k):
        return tiling
    return replace(deeper, resident=1, ahead=min(2, deeper.share // deeper.k)) if resident == 1 else deeper
