import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import brojax
from tests.support import assert_close


class Mixed(nnx.Module):
    def __init__(self, seed, width=4):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([brojax.nn.Linear(3, 2, rngs=rngs), nnx.Linear(2, width, rngs=rngs)])
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.steps = nnx.Variable(np.int32(seed))
        self.rate = nnx.Variable(seed / 2)
        self.frequencies = jax.device_put(np.float32([seed, 1]))  # In no variable.


def weights(module):
    return nnx.state(module, nnx.Not(nnx.RngState))


@pytest.mark.parametrize("abstract", [False, True])
def test_a_users_module_round_trips(tmp_path, abstract):
    saved, other = Mixed(7), nnx.eval_shape(lambda: Mixed(1)) if abstract else Mixed(1)
    saved.norm.mean[...] += 2
    brojax.save_weights(saved, tmp_path / "new" / "w.safetensors")
    brojax.load_weights(other, tmp_path / "new" / "w.safetensors")
    assert_close(weights(other), weights(saved), 0)
    assert other.frequencies.tolist() == [7, 1]


def test_two_files_can_be_saved_to_one_folder_at_once(tmp_path, monkeypatch):
    module = nnx.Dict(w=nnx.Param(np.float32([1, 2])))

    def save_another_first(descriptor):
        monkeypatch.undo()
        brojax.save_weights(module, tmp_path / "b")

    monkeypatch.setattr("os.fsync", save_another_first)
    brojax.save_weights(module, tmp_path / "a")
    saved = {file.name: load_file(file)["w"].tolist() for file in tmp_path.iterdir()}
    assert saved == {"a": [1, 2], "b": [1, 2]}


def test_a_transposed_view_is_written_as_it_reads(tmp_path):
    module = nnx.Dict(w=nnx.Param(np.array([[1, 2, 3], [4, 5, 6]], np.float32).T))
    brojax.save_weights(module, tmp_path / "w.safetensors")
    assert load_file(tmp_path / "w.safetensors")["w"].tolist() == [[1, 4], [2, 5], [3, 6]]


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    brojax.save_weights(Mixed(0), tmp_path / "w.safetensors")
    other = Mixed(1, width=5)
    before = jax.tree.leaves(weights(other))
    with pytest.raises(ValueError, match=r"layers\.1\.bias in .* has shape \[4\]"):
        brojax.load_weights(other, tmp_path / "w.safetensors")
    assert_close(weights(other), before, 0)


def test_save_points_a_users_module_to_save_weights(tmp_path):
    with pytest.raises(TypeError, match="save_weights takes any module"):
        brojax.save(Mixed(0), tmp_path)
