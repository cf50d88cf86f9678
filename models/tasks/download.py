"""Fetching a file whose size and checksum are known, once."""

import hashlib
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from layerbench.impls.files import write_atomically

TIMEOUT_S = 30
BLOCK_BYTES = 1 << 16


class DownloadError(ValueError):
    """The message says what went wrong, and the caller adds what to do."""


@dataclass(frozen=True)
class Download:
    """A file as it should arrive. `size` is in bytes."""

    name: str
    size: int
    sha256: str

    def _matches(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256

    def fetch(self, base_url: str, folder: Path) -> None:
        """Unless the folder has it already, undamaged. Nothing is kept of a download that fails."""
        path, url = folder / self.name, f"{base_url.rstrip('/')}/{self.name}"
        if path.is_file() and self._matches(path.read_bytes()):
            return
        content = bytearray()
        columns = ("{task.description}", BarColumn(), DownloadColumn(), TransferSpeedColumn())
        try:
            with (
                urllib.request.urlopen(url, timeout=TIMEOUT_S) as response,
                Progress(*columns, console=Console(stderr=True)) as bar,
            ):
                task = bar.add_task(self.name, total=self.size)
                while len(content) <= self.size and (block := response.read(BLOCK_BYTES)):
                    content += block
                    bar.advance(task, len(block))
        except (OSError, HTTPException, ValueError) as error:
            raise DownloadError(f"{url} cannot be downloaded ({error}).") from None
        if not self._matches(bytes(content)):
            raise DownloadError(f"{url} gave {len(content):,} bytes with the wrong checksum.")
        write_atomically(path, bytes(content))
