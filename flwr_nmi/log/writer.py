"""Write a run's log so that every finished round survives a crash."""

import os
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from flwr_nmi.log.codec import FORMAT, VERSION, to_line
from flwr_nmi.records import RoundReport


class LogWriter:
    """Creates a new file under `folder`, with its header."""

    def __init__(self, folder: str | os.PathLike[str], header: Mapping[str, Any]) -> None:
        now = datetime.now(UTC)
        name = f"nmi-{now:%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}.jsonl"
        self.path = Path(folder).expanduser().resolve() / name
        created = now.isoformat(timespec="seconds")
        line = to_line({"format": FORMAT, "version": VERSION, "created": created, **header})
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("xb") as file:
                file.write(line)
        except OSError as error:
            raise type(error)(
                f'cannot write a log in log_dir "{self.path.parent}" ({error.strerror}); '
                "choose a writable folder, or log_dir=None for no log"
            ) from error
        self._whole_bytes = len(line)
        self._unwritten: list[bytes] = []

    def append(self, report: RoundReport) -> None:
        """After a failure such as a full disk, the next call writes over the torn line."""
        self._unwritten.append(to_line(report))
        with self.path.open("r+b") as file:
            file.seek(self._whole_bytes)
            file.writelines(self._unwritten)
            file.flush()
            self._whole_bytes = file.tell()
        self._unwritten.clear()
