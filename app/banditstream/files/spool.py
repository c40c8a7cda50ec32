"""Data frames in an unnamed temporary file, which not even SIGKILL leaves behind."""

import os
import tempfile

import polars as pl

from banditstream_schemas import UserError


class Spool:
    """An append-only sequence of frames. Memory holds only their offsets."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = [0]

    def append(self, frame: pl.DataFrame) -> None:
        try:
            self._file.seek(0, os.SEEK_END)
            self._file.write(frame.write_ipc_stream(None, compression="lz4").getbuffer())
            self._file.flush()
        except OSError as error:
            raise UserError(f"cannot write to the temporary directory: {error}") from None
        self._offsets.append(self._file.tell())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> pl.DataFrame:
        start, end = self._offsets[index], self._offsets[index + 1]
        self._file.seek(start)
        return pl.read_ipc_stream(self._file.read(end - start))

    def close(self) -> None:
        self._file.close()
