"""Reads and writes matrices in Kaldi's ark files.

This is the only module that uses kaldiio, whose licence allows evaluation only.
"""

import io
import struct
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from espnet2_aac.errors import AacError

type Matrix = NDArray[np.float32]

_COMPRESSION_METHOD = {32: None, 16: 3, 8: 5}  # Kaldi's kTwoByteAuto and kOneByteAuto
_MAX_VALUES = 1 << 28
# How each kind of binary matrix begins, and the `struct` format of the numbers of rows and columns that follow.
_MATRIX_MARKS = {b"\0BFM ": "<xixi", b"\0BDM ": "<xixi", b"\0BCM ": "<8xii", b"\0BCM2 ": "<8xii", b"\0BCM3 ": "<8xii"}
_OTHER_MARKS: dict[bytes | tuple[bytes, ...], str] = {
    (b"\0BFV ", b"\0BDV ", b"\0B\4"): "a vector",
    b"[": "Kaldi's text format",
    (b"RIFF", b"fLaC", b"AUDIO"): "audio",
    (b"PKL", b"NPY"): "a Python object",
}


def append_matrix(stream: BinaryIO, key: str, matrix: Matrix, bits: int) -> tuple[int, int]:
    """Append a matrix to an ark under `key`, with 32, 16 or 8 bits for each value.

    Returns:
        The offset that an scp line gives for the matrix, and the CRC-32 of its bytes.
    """
    import kaldiio

    kaldiio.save_ark(entry := io.BytesIO(), {key: matrix}, compression_method=_COMPRESSION_METHOD[bits])
    start, offset = len(key.encode()) + 1, stream.tell()
    stream.write(entry.getbuffer())
    return offset + start, zlib.crc32(entry.getbuffer()[start:])


def read_matrix(location: str, checksum: int | None = None) -> Matrix:
    """Read the binary matrix at `path:offset`, and compare its CRC-32 with `checksum` if that is given.

    `kaldiio.load_mat` would run a location that ends in `|` and unpickle an entry that asks for it, so it is not used.

    Raises:
        AacError: if the location is no file with an offset, or the matrix is damaged.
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
                matrix = np.require(read_matrix_or_vector(stream), np.float32, ["C", "W"])
            size = stream.tell() - stream.seek(int(offset))
            if checksum is not None and checksum != zlib.crc32(stream.read(size)):
                raise ValueError("another checksum")
            return matrix
        except (ValueError, AssertionError, struct.error) as error:
            raise AacError(f"{location}: damaged or cut off") from error


def read_features(path: Path, offset: int | None) -> Matrix:
    """Read a user's matrix of features from an ark, or from a file of its own in Kaldi's or NumPy's format.

    Raises:
        AacError: if there is no matrix. The message says what was found instead.
    """
    if not path.is_file():
        raise AacError(f"{path}: no such file")
    with path.open("rb") as stream:
        stream.seek(offset or 0)
        header = stream.read(22)
    if offset is None and header.startswith(b"\x93NUMPY"):
        return _read_npy(path)
    location = f"{path}:{offset or 0}"
    if not header:
        raise AacError(f"{location}: past the end of the file, which is cut off or has been written anew")
    if not header.startswith(tuple(_MATRIX_MARKS)):
        found = next((kind for mark, kind in _OTHER_MARKS.items() if header.lstrip(b" ").startswith(mark)), None)
        advice = "The offsets must be those that were written with this very ark"
        raise AacError(f"{location}: {found}, not a binary matrix" if found else f"{location}: no matrix. {advice}")
    if len(header) >= 15 and _declared_values(header.ljust(22, b"\0")) == 0:
        raise AacError(f"{location}: the matrix is empty")
    return read_matrix(location)


def _read_npy(path: Path) -> Matrix:
    """Read a matrix of floats from a `.npy` file, without unpickling anything."""
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, SyntaxError, TokenError) as error:
        raise AacError(f"{path}: damaged, cut off, or no array of numbers") from error
    if array.ndim != 2 or not 0 < array.size <= _MAX_VALUES or array.dtype.kind != "f":
        raise AacError(f"{path}: must be a matrix of floats (steps, size), not {array.dtype} of shape {array.shape}")
    with np.errstate(over="ignore"):  # the caller refuses what is not finite
        return np.array(array, np.float32, order="C")


def _declared_values(header: bytes) -> int:
    """Return the number of values that a binary matrix's header declares, or 0 if it is no such header."""
    for mark, sizes in _MATRIX_MARKS.items():
        if header.startswith(mark):
            rows, columns = struct.unpack_from(sizes, header, len(mark))
            return max(rows, 0) * columns
    return 0
