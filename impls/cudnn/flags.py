"""cuDNN's tuning flags. docs/cudnn.md says what each does."""

from dataclasses import dataclass

MIB = 1 << 20
MAX_WORKSPACE_MB = 1 << 30
"""cuDNN counts bytes in 64 bits."""


@dataclass(frozen=True)
class Flags:
    workspace_limit_mb: int = 4096
    exhaustive_search: bool = False
    deterministic: bool = False
    batchnorm_spatial_persistent: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.workspace_limit_mb <= MAX_WORKSPACE_MB:
            raise ValueError(
                f"workspace_limit_mb is {self.workspace_limit_mb!r}. Use a number from 0 to {MAX_WORKSPACE_MB:,}."
            )

    @property
    def workspace_bytes(self) -> int:
        return int(self.workspace_limit_mb * MIB)
