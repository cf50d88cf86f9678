"""What the convolution and MLP kernels need to know of the GPU."""

from dataclasses import dataclass

from layerbench.impls.runtime import driver


@dataclass(frozen=True)
class Chip:
    """`shared_bytes` is the most that a block may have, and `warpgroups` says whether there is wgmma.

    `ampere` says whether there are the mma shapes and asynchronous copies of compute capability 8.0.
    `early_launch` says whether a kernel can start while the one before it runs.
    """

    multiprocessors: int
    shared_bytes: int
    warpgroups: bool = False
    ampere: bool = True
    early_launch: bool = False


def current_chip() -> Chip:
    major = driver.attribute("major")
    sizes = driver.attribute("multiprocessors"), driver.attribute("shared_bytes")
    return Chip(*sizes, warpgroups=major == 9, ampere=major >= 8, early_launch=major >= 9)
