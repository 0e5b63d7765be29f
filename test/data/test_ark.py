import kaldiio
import numpy as np
import pytest

from espnet2_aac.data.ark import append_matrix, read_features, read_matrix
from espnet2_aac.errors import AacError


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 0), (16, 1e-4), (8, 2e-2)])
def test_matrices_are_kaldis_and_as_exact_as_their_bits(tmp_path, bits, tolerance):
    matrix, path = np.random.default_rng(0).normal(size=(100, 20)).astype(np.float32), tmp_path / "a, b:c.ark"
    with path.open("wb") as ark:
        offsets = [append_matrix(ark, key, matrix * sign, bits) for key, sign in (("é", -1), ("b", 1))]
    np.testing.assert_allclose(read_matrix(f"{path}:{offsets[1][0]}", offsets[1][1]), matrix, atol=tolerance, rtol=0)
    assert [key for key, _ in kaldiio.load_ark(str(path))] == ["é", "b"]
    assert path.stat().st_size == pytest.approx(2 * matrix.size * bits / 8, abs=60)


def test_a_location_never_runs_a_command(tmp_path):
    for location in f"touch {tmp_path}/ran |", f"touch {tmp_path}/ran |:0":
        with pytest.raises(AacError, match="never run"):
            read_matrix(location)
    assert not (tmp_path / "ran").exists()


def test_an_entry_is_never_unpickled(tmp_path):
    kaldiio.save_ark(str(tmp_path / "a.ark"), {"a": np.ones((2, 2))}, write_function="pickle")
    with pytest.raises(AacError, match="damaged"):
        read_matrix(f"{tmp_path}/a.ark:2")


@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data[:8] + b"\xff\xff\xff\x7f" + data[12:]])
def test_a_cut_off_or_oversized_entry_is_refused(tmp_path, damage):
    kaldiio.save_ark(str(path := tmp_path / "a.ark"), {"a": np.ones((4, 4), np.float32)})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(AacError, match="damaged or cut off"):
        read_matrix(f"{path}:2")


@pytest.mark.parametrize(("dtype", "method"), [(np.float64, None), *((np.float32, method) for method in range(1, 6))])
def test_a_users_matrix_is_read_as_kaldiio_reads_it(tmp_path, dtype, method):
    matrix = np.random.default_rng(0).normal(size=(20, 4)).astype(dtype)
    kaldiio.save_ark(str(ark := tmp_path / "a.ark"), {"a": matrix}, compression_method=method)
    kaldiio.save_mat(str(alone := tmp_path / "a.mat"), matrix, compression_method=method)
    expected = kaldiio.load_mat(f"{ark}:2").astype(np.float32)
    assert np.array_equal(read_features(ark, 2), expected) and np.array_equal(read_features(alone, None), expected)


def test_a_users_file_that_is_no_matrix_is_told_apart(tmp_path):
    kaldiio.save_ark(str(tmp_path / "text.ark"), {"a": np.ones((2, 2))}, text=True)
    kaldiio.save_ark(str(tmp_path / "pickle.ark"), {"a": np.ones((2, 2))}, write_function="pickle")
    np.save(tmp_path / "cube.npy", np.ones((2, 2, 2)))
    np.save(tmp_path / "objects.npy", np.array([[{}]]))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cube.npy").read_bytes()[:-9])
    causes = {"text.ark": "text format", "pickle.ark": "Python object", "cube.npy": "of shape", "cut.npy": "cut off"}
    for name, cause in (causes | {"objects.npy": "no array of numbers"}).items():
        with pytest.raises(AacError, match=f"{name}.*{cause}"):
            read_features(tmp_path / name, 2 if name.endswith("ark") else None)
