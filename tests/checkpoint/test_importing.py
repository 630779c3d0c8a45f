"""`load_weights` and `save_weights` on files that something else laid out."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import brojax
from brojax import StoredAs, nn

RANDOM = np.random.default_rng(0)
Q, K, V = (RANDOM.normal(size=(rows, 4)).astype("f") for rows in (6, 2, 2))  # [out, in]
QB, KB, VB = (RANDOM.normal(size=rows).astype("f") for rows in (6, 2, 2))
PLAIN = {"q.weight": Q, "k.weight": K, "v.weight": V, "q.bias": QB, "k.bias": KB, "v.bias": VB}
FUSED = {name: StoredAs("qkv", part=i) for i, name in enumerate("qkv")}


def linear(inputs, outputs, **options):
    return nn.Linear(inputs, outputs, kernel_init=zeros, rngs=nnx.Rngs(0), **options)


def zeros(key, shape, dtype):
    return jax.device_put(np.zeros(shape, dtype))


def projections(**options):
    return nnx.Dict(
        {name: linear(4, n, **options) for name, n in zip("qkv", (6, 2, 2), strict=True)}
    )


def held(module):
    flat = nnx.to_flat_state(nnx.state(module))
    return {".".join(map(str, path)): np.asarray(x[...]) for path, x in flat}


def mesh_of_two(kind=jax.sharding.AxisType.Auto):
    return jax.make_mesh((2,), ("fsdp",), (kind,))


@pytest.fixture
def write(tmp_path):
    def write(tensors, name="in.safetensors"):
        save_file({key: np.array(x, order="C") for key, x in tensors.items()}, tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def saved(tmp_path):
    def saved(module, layout="torch", **options):
        brojax.save_weights(module, tmp_path / "out", layout=layout, **options)
        return load_file(tmp_path / "out")

    return saved


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, name, strict=True)


def nested():
    one = lambda: nnx.Dict(w=nnx.Param(np.float32([1])))  # noqa: E731
    return nnx.Dict(fc=one(), fc2=one(), body=nnx.Dict(fc=one()), w=nnx.Param(np.float32([1])))


@pytest.mark.parametrize(
    ("rename", "names"),
    [
        (None, "fc.w fc2.w body.fc.w w"),
        (str.upper, "FC.W FC2.W BODY.FC.W W"),
        ({"fc": "a.b"}, "a.b.w fc2.w body.a.b.w w"),
        ({"fc.": "a."}, "a.w fc2.w body.fc.w w"),
        ({".fc": "a"}, "fc.w fc2.w body.a.w w"),
        ({"fc.w": "a", "w": "b"}, "a fc2.w body.fc.w b"),
        ({"fc": "a", "body.fc": "b"}, "a.w fc2.w b.w w"),
        ({"fc": "fc2", "fc2": "fc"}, "fc2.w fc.w body.fc2.w w"),
        ({"body": "", "fc.": "a."}, "a.w fc2.w fc.w w"),
        ({"": "m.", "fc2.": "head.", "w": "b"}, "m.fc.w head.w m.body.fc.w m.b"),
        ({"fc": None}, "fc2.w w"),
    ],
)
def test_each_form_of_rename(rename, names, saved):
    module = nested()
    paths = [module.fc.w, module.fc2.w, module.body.fc.w, module.w]
    kept = paths if len(names.split()) == 4 else paths[1::2]
    for i, variable in enumerate(kept):
        variable.set_value(np.float32([i + 2]))
    expected = {name: np.float32([i + 2]) for i, name in enumerate(names.split())}
    assert_same(saved(module, rename=rename), expected)


DESCRIBED = {
    "plain": (None, PLAIN),
    "fused": (FUSED, {"qkv.weight": np.vstack([Q, K, V]), "qkv.bias": np.hstack([QB, KB, VB])}),
    "fused-and-transposed": (
        lambda name: StoredAs("c" + name[1:], part="vqk".index(name[0]), transpose=True),
        {"c.weight": np.hstack([V.T, Q.T, K.T]), "c.bias": np.hstack([VB, QB, KB])},
    ),
    "fused-along-the-inputs": (
        {f"{x}.weight": StoredAs("kv", part=i, axis=-1) for i, x in enumerate("kv")},
        {"kv": np.hstack([K, V])} | {n: PLAIN[n] for n in PLAIN.keys() - {"k.weight", "v.weight"}},
    ),
    "split": (
        {"q": ("a", "b", StoredAs("c", transpose=True))},
        {"a.weight": Q[:2], "b.weight": Q[2:4], "c.weight": Q[4:].T}
        | {"a.bias": QB[:2], "b.bias": QB[2:4], "c.bias": QB[4:]}
        | {name: x for name, x in PLAIN.items() if name[0] != "q"},
    ),
    "reshaped": (
        {"q.weight": StoredAs(shape=(-1, 4, 1, 1)), "k.weight": StoredAs(transpose=True)},
        PLAIN | {"q.weight": Q[..., None, None], "k.weight": K.T},
    ),
    "stacked": (
        {f"{x}.weight": StoredAs("kv", part=i, shape=(1, 2, 4)) for i, x in enumerate("kv")},
        {"kv": np.stack([K, V])} | {n: PLAIN[n] for n in PLAIN.keys() - {"k.weight", "v.weight"}},
    ),
    "copied": ({"q.weight": StoredAs(copies=["head"])}, PLAIN | {"head": Q}),
}
LOADED = {name.replace("weight", "kernel"): x.T for name, x in PLAIN.items()}


@pytest.fixture(scope="module")
def outline():
    return nnx.eval_shape(projections)


@pytest.mark.parametrize("split", [None, ("fsdp", None), (None, "fsdp")], ids=str)
@pytest.mark.parametrize(("rename", "tensors"), DESCRIBED.values(), ids=DESCRIBED)
def test_a_described_file_loads_and_is_written_back(rename, tensors, split, outline, write, saved):
    module = nnx.clone(outline)
    sharding = split and jax.NamedSharding(mesh_of_two(), jax.P(*split))
    for kernel in (module[name].kernel for name in "qkv"):
        kernel.set_value(jax.ShapeDtypeStruct(kernel.shape, kernel.dtype, sharding=sharding))
    assert not brojax.load_weights(module, write(tensors), layout="torch", rename=rename)
    assert_same(held(module), LOADED)
    assert split is None or module.k.kernel[...].sharding == sharding
    assert_same(saved(module, rename=rename), tensors)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ("q", "rename is a str; it needs a function or a dict"),
        ({0: "a"}, "keys need to be strings"),
        ({"q": "a"}.get, "rename gives None for"),
        ({"q.wieght": "a"}, r"'q.wieght', which applies to no tensor; .* such as q.weight"),
        ({"k": "v"}, r"would be stored under one name, v\."),
        ({"k": StoredAs("kv", part=1), "v": StoredAs("kv", part=2)}, "need to count up from 0"),
        (FUSED | {"q": StoredAs("qkv", part=0, transpose=True)}, "cannot be joined as qkv.weight"),
        ({"k": ("a", "b", "c")}, "into 3 equal parts along axis 0"),
        ({"q.weight": StoredAs(shape=(5, -1))}, r"cannot reshape q.weight from \[6, 4\]"),
        ({"q.bias": StoredAs(part=0, axis=1)}, "cannot join q.bias to others along axis 1"),
        ({"q.bias": StoredAs(part=0, copies=["a"])}, "copies to q.bias, which is stored in parts"),
    ],
)
def test_a_rename_that_cannot_be_right_is_refused(rename, message, outline, write):
    with pytest.raises((TypeError, ValueError), match=message):
        brojax.load_weights(outline, write(PLAIN), layout="torch", rename=rename)


def misfit():
    tensors = PLAIN | {"q.weight": Q.T, "k.bias": KB.astype(np.int8), "pooler": Q}
    tensors["value.weight"] = tensors.pop("v.weight")
    return tensors


REPORT = [
    "missing: v.weight (nearest in the file: value.weight)",
    "surplus: pooler",
    "surplus: value.weight",
    "misshapen: k.bias in the file is int8, not float32; is it quantised?",
    "misshapen: q.weight in the file has shape [4, 6], and the model needs [6, 4]",
]


def test_a_mismatch_is_listed_and_changes_nothing(write):
    module = projections()
    with pytest.raises(ValueError, match="nothing was loaded") as error:
        brojax.load_weights(module, write(misfit()), layout="torch")
    assert [line.strip() for line in str(error.value).splitlines()[1:-1]] == REPORT
    assert not any(x.any() for x in held(module).values())


def test_without_strict_what_fits_is_loaded_and_the_rest_returned(write):
    module = projections()
    left = brojax.load_weights(module, write(misfit()), layout="torch", strict=False)
    assert str(left).splitlines() == REPORT
    assert (left.missing, left.surplus) == (("v.weight",), ("pooler", "value.weight"))
    assert left.misshapen == ("k.bias", "q.weight")
    untouched = {name: np.zeros_like(LOADED[name]) for name in ("v.kernel", "k.bias", "q.kernel")}
    assert_same(held(module), LOADED | untouched)


def test_a_long_mismatch_is_cut_short_and_points_to_the_layout(outline, write):
    with pytest.raises(ValueError, match=r'(?s)surplus: 13 more\n.*Pass layout="torch"'):
        brojax.load_weights(outline, write(PLAIN | {f"x{i}": QB for i in range(20)}))


def test_without_strict_loading_nothing_is_not_silent(write):
    file = write({f"model.{name}": x for name, x in PLAIN.items()})
    with pytest.warns(UserWarning, match=r"(?s)loaded nothing.*nearest in the file: model\.k\.b"):
        brojax.load_weights(projections(), file, layout="torch", strict=False)


def test_a_weight_left_abstract_is_named_and_cannot_be_saved(outline, write, saved):
    module = nnx.clone(outline)
    with pytest.warns(UserWarning, match="left k.bias, q.kernel, v.kernel abstract"):
        brojax.load_weights(module, write(misfit()), layout="torch", strict=False)
    with pytest.raises(ValueError, match=r"has none for k\.bias, q\.kernel, v\.kernel"):
        saved(module)


@pytest.mark.parametrize(
    ("stored", "dtype", "message"),
    [
        (np.float32([1e5]), np.float16, "small holds 1e.05, and float16 ends at 65504"),
        (np.int64([2**31]), np.int32, "small holds 2147483648, which does not fit in int32"),
    ],
)
def test_a_value_that_its_type_cannot_hold_changes_nothing(stored, dtype, message, write):
    module = nnx.Dict(large=nnx.Param(np.zeros(6, "f")), small=nnx.Variable(np.zeros(1, dtype)))
    with pytest.raises(ValueError, match=message):
        brojax.load_weights(module, write({"large": QB, "small": stored}))
    assert not module.large[...].any()


def test_abstract_dropout_gets_keys_that_differ(write):
    def build():
        layers = {name: nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for name in ("one", "other")}
        return nnx.Dict(**projections(), **layers)

    brojax.load_weights(module := nnx.eval_shape(build), write(PLAIN), layout="torch")
    assert (module.one(np.ones(64)) != module.other(np.ones(64))).any()


def test_a_pickle_is_named_as_one(outline, tmp_path):
    (file := tmp_path / "pytorch_model.bin").write_bytes(b"PK\3\4" + bytes(20))
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is a pickle"):
        brojax.load_weights(outline, file)


def test_each_weight_keeps_its_dtype(write):
    module = projections(param_dtype=jnp.bfloat16)
    brojax.load_weights(module, write(PLAIN), layout="torch")
    assert_same(held(module), {name: x.astype(jnp.bfloat16) for name, x in LOADED.items()})


def test_counters_and_masks_are_not_surplus_but_a_learned_bias_is(outline, write):
    extras = {"bn.num_batches_tracked": np.int64(3), "position_ids": np.arange(4)[None]}
    extras |= {"h.0.attn.bias": np.ones((1, 1, 4, 4), "f"), "h.1.attn.bias": QB}
    file = write(PLAIN | extras)
    left = brojax.load_weights(nnx.clone(outline), file, layout="torch", strict=False)
    assert left.surplus == ("h.1.attn.bias",)


def test_a_folder_with_or_without_shards(outline, write, tmp_path):
    files = {name: f"model-{name[0]}.safetensors" for name in PLAIN}
    for file in set(files.values()):
        write({name: x for name, x in PLAIN.items() if files[name] == file}, file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    brojax.load_weights(module := nnx.clone(outline), source=tmp_path, layout="torch")
    assert_same(held(module), LOADED)

    (tmp_path / files["k.bias"]).unlink()
    with pytest.raises(FileNotFoundError, match=r"model-k\.safetensors is missing"):
        brojax.load_weights(module, tmp_path, layout="torch", strict=False)

    write({name: -x for name, x in PLAIN.items()}, "model.safetensors")
    brojax.load_weights(module, file=str(tmp_path), layout="torch")
    assert_same(held(module), {name: -x for name, x in LOADED.items()})


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_an_abstract_module_is_split_over_the_mesh_in_force(kind, write):
    with jax.set_mesh(mesh_of_two(kind)):
        module = nnx.eval_shape(lambda: nnx.Dict(q=nnx.Linear(4, 6, rngs=nnx.Rngs(0))))
        brojax.load_weights(module, write({"q.weight": Q, "q.bias": QB}), layout="torch")
    halves = [shard.data for shard in module.q.kernel[...].addressable_shards]
    np.testing.assert_array_equal(halves, [Q.T[:2], Q.T[2:]])


def tied():
    layer = linear(4, 6, use_bias=False)
    return nnx.Dict(b=layer, a=layer)


@pytest.mark.parametrize("names", [["a"], ["b"], ["a", "b"]])
def test_a_shared_variable_loads_from_any_of_its_names(names, write, saved):
    module = tied()
    brojax.load_weights(module, write({f"{name}.weight": Q for name in names}), layout="torch")
    assert_same(saved(module), {"a.weight": Q, "b.weight": Q})
    assert_same(saved(module, "flax"), {"a.kernel": Q.T})
    assert_same(saved(module, "flax", rename={"a": None, "b": "c"}), {"c.kernel": Q.T})


def test_two_values_for_a_shared_variable_are_refused(write):
    with pytest.raises(ValueError, match=r"differs from .* the module has one weight for both"):
        brojax.load_weights(tied(), write({"a.weight": Q, "b.weight": -Q}), layout="torch")


def test_a_layer_with_no_twin_keeps_its_own_names(saved):
    class Cell(nnx.RNNCellBase):
        def __init__(self):
            self.gates = linear(4, 6, use_bias=False)

    einsum = nnx.Einsum("ab,bc->ac", (4, 6), kernel_init=zeros, rngs=nnx.Rngs(0))
    shapes = {name: x.shape for name, x in saved(nnx.Dict(cell=Cell(), einsum=einsum)).items()}
    assert shapes == {"cell.gates.weight": (6, 4), "einsum.kernel": (4, 6)}


def test_stacked_layers_and_an_unknown_layout_are_refused(saved):
    stacked = linear(4, 6)
    stacked.kernel.set_value(np.zeros((2, 4, 6), "f"))
    with pytest.raises(ValueError, match=r"kernel has 3 axes, .* not stacked by nnx\.vmap"):
        saved(stacked)
    with pytest.raises(ValueError, match="layout is 'pt'"):
        saved(stacked, "pt")
