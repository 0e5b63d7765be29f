"""Kaldi ark matrices. The only module that uses kaldiio, whose licence allows evaluation only."""

import io
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from espnet2_aac.errors import AacError

type Matrix = NDArray[np.float32]

_COMPRESSION_METHOD = {32: None, 16: 3, 8: 5}  # Kaldi's kTwoByteAuto and kOneByteAuto
_MAX_VALUES = 1 << 28


def append_matrix(stream: BinaryIO, key: str, matrix: Matrix, bits: int) -> tuple[int, int]:
    """Write one entry. Returns the offset that an scp line gives for it, and the checksum of its matrix's bytes."""
    import kaldiio

    kaldiio.save_ark(entry := io.BytesIO(), {key: matrix}, compression_method=_COMPRESSION_METHOD[bits])
    start, offset = len(key.encode()) + 1, stream.tell()
    stream.write(entry.getbuffer())
    return offset + start, zlib.crc32(entry.getbuffer()[start:])


def read_matrix(location: str, checksum: int | None = None) -> Matrix:
    """The matrix at `path:offset`.

    `kaldiio.load_mat` would run a location that ends in `|` and unpickle an entry that asks for it.
    This opens a plain file and accepts nothing but a binary matrix.
    """
    from kaldiio.matio import read_matrix_or_vector

    path, _, offset = location.rpartition(":")
    if not offset.isdecimal() or not Path(path).is_file():
        raise AacError(f"{location!r}: not an ark file and an offset; commands are never run")
    with open(path, "rb") as stream:
        try:
            stream.seek(int(offset))
            if not 0 < _declared_values(stream.read(22)) <= _MAX_VALUES:
                raise ValueError("no matrix of a possible size")
            stream.seek(int(offset))
            with np.errstate(all="ignore"):  # a damaged header may overflow
                matrix = np.require(read_matrix_or_vector(stream), np.float32, "W")
            size = stream.tell() - stream.seek(int(offset))
            if checksum is not None and checksum != zlib.crc32(stream.read(size)):
                raise ValueError("another checksum")
            return matrix
        except (ValueError, AssertionError, struct.error) as error:
            raise AacError(f"{location}: damaged or cut off") from error


def _declared_values(header: bytes) -> int:
    if header.startswith(b"\0BFM "):
        rows, columns = struct.unpack_from("<xixi", header, 5)
    elif header.startswith((b"\0BCM2 ", b"\0BCM3 ")):
        rows, columns = struct.unpack_from("<8xii", header, 6)
    else:
        return 0
    return max(rows, 0) * columns
