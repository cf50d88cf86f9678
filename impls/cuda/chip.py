"""What the convolution and MLP kernels need to know of the GPU."""

from dataclasses import dataclass

from layerbench.impls.engine import driver


@dataclass(frozen=True)
class Chip:
    """`shared_bytes` is the most that a block may have, and `warpgroups` says whether there is wgmma."""

    multiprocessors: int
    shared_bytes: int
    warpgroups: bool = False


def current_chip() -> Chip:
    return Chip(driver.attribute("multiprocessors"), driver.attribute("shared_bytes"), driver.attribute("major") == 9)
