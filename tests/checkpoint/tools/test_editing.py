"""edit and average."""

import functools
import glob
import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tests.support.tools import (
    GRAPH,
    VALUE,
    assert_identical,
    contents,
    error,
    flip_byte,
    keras_model,
    module,
    noise,
    report,
    run,
    tf_load,
)
from tffs import checkpoint

W, B, H = noise(3, 2), noise(2, seed=1), noise(4, seed=2)


def test_select_drop_rename_and_reshard(tf, saved, tensors):
    edits = "--drop", "bias", "--drop", "^half", "--rename", r"^dense/(\w+)", r"\1_0"
    run("edit", saved, "out", *edits, "--rename", "_0", "_1", "--max-shard-size", "30KB")
    tensors["kernel_1"] = tensors.pop("dense/kernel")
    del tensors["dense/bias"], tensors["half"]
    assert_identical(tf_load(tf, "out"), tensors)
    sizes = [os.path.getsize(name) for name in os.listdir() if name.startswith("out.data")]
    assert len(sizes) >= 3 and max(sizes) <= 30_000
    assert report("inspect", "out")["metadata"] == {"run": "one", "lr": [0.5]}
    run("edit", saved, "few", "-s", "^step$", "-s", "words")
    assert sorted(tf_load(tf, "few")) == ["step", "words"]


def test_quantized_and_variant_tensors_survive(tf):
    iterator = iter(tf.data.Dataset.range(5))
    next(iterator)
    tf.train.Checkpoint(it=iterator, w=tf.Variable(W)).write("m")
    run("edit", "m", "out", "--rename", "^it/", "input/")
    fresh = iter(tf.data.Dataset.range(5))
    tf.train.Checkpoint(input=fresh, w=tf.Variable(W)).read("out").assert_consumed()
    assert next(fresh) == 1
    checkpoint.save("q", {"q": tf.constant([1, 2], tf.qint8)})
    run("edit", "q", "r", "--rename", "q", "r")
    assert tf.train.load_checkpoint("r").get_variable_to_dtype_map() == {"r": tf.qint8}


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        (["--rename", "bias", "kernel"], "would collide with 'dense/bias'"),
        (["--rename", "^mask$", "step"], "would collide"),
        (["--rename", "nothing", "x"], "renames nothing"),
        (["--rename", "step", r"\2"], "not a replacement"),
        (["--rename", "step", ""], "cannot be renamed"),
        (["--drop", "nothing"], "matches no tensor"),
        (["-s", "step", "-s", "nothing"], "matches no tensor"),
        (["--drop", "."], "no tensor would be left"),
        (["--strip-optimizer"], "no optimizer state"),
        (["--cast", "int8"], "only to floating point"),
        (["--cast", "step=float16"], "no floating-point tensor that matches 'step'"),
        (["--max-shard-size", "big"], "not a size"),
        (["--in-place"], "either DESTINATION or --in-place"),
    ],
)
def test_bad_edits_write_nothing(saved, edits, cause):
    before = contents(".")
    assert cause in error("edit", saved, "out", *edits)
    assert contents(".") == before


def test_dry_run_and_force(saved):
    before = contents(".")
    [change] = report("edit", saved, "out", "--drop", "step", "--dry-run")["changes"]
    assert change == {
        "before": {"name": "step", "dtype": "int64", "shape": []},
        "after": None,
        "replaced": [],
    }
    assert "to count" in run("edit", saved, "out", "--rename", "step", "count", "-n").stdout
    assert "--force" in error("edit", saved, saved, "--drop", "step")
    assert "exact prefix" in error("edit", "run", "--in-place", "--drop", "step")
    assert "cannot hold string" in error("edit", saved, "out.safetensors")
    assert contents(".") == before


@pytest.mark.parametrize("is_remote", [False, True])
def test_in_place(tensors, is_remote, request):
    prefix = f"{request.getfixturevalue('s3_url')}/m" if is_remote else "m"
    checkpoint.save(prefix, tensors)
    run("edit", prefix, "--in-place", "--drop", "step", "--max-shard-size", "30KB")
    del tensors["step"]
    assert_identical(checkpoint.load(prefix), tensors)


@pytest.mark.parametrize("path", ["hub", "hub/model.safetensors"])
@pytest.mark.parametrize("max_shard_size", [None, 16])
def test_an_export_in_place(path, max_shard_size):
    tensors = {"a": noise(4), "b": noise(4), "c": noise(4)}
    checkpoint.save("hub/model.safetensors", tensors, max_shard_size=max_shard_size)
    run("edit", path, "--in-place", "--drop", "c")
    [file] = glob.glob("hub/*.safetensors")
    assert_identical(safetensors.numpy.load_file(file), {"a": tensors["a"], "b": tensors["b"]})
    assert list(checkpoint.load("hub")) == ["a", "b"]


def test_a_failed_edit_in_place_changes_nothing():
    checkpoint.save("m", {"a": noise(9000), "b": np.float32([1, 7e4])})
    before = contents(".")
    assert "tensor 'b': it holds 70000" in error("edit", "m", "--in-place", "--cast", "float16")
    assert contents(".") == before
    flip_byte("m.data-00000-of-00001", -1)
    assert "checksum mismatch" in error("edit", "m", "out", "--rename", "a", "c")
    assert sorted(os.listdir()) == sorted(before)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_cast_rounds_as_tensorflow_does(tf, dtype):
    values = noise(9000)
    values[:6] = np.inf, -np.inf, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65519
    checkpoint.save("m", {"w": values, "norm": B, "step": 7})
    assert "same dtype" in run("edit", "m", "out", "--cast", dtype, "--cast", "norm=float32").stderr
    expected = {"w": tf.cast(values, dtype).numpy(), "norm": B, "step": 7}
    assert_identical(tf_load(tf, "out"), expected)


@pytest.mark.parametrize(
    ("scalar", "slot", "others"),
    [
        ("opt/state/0/step", "opt/state/0/exp_avg", ["opt/param_groups/0/lr"]),
        ("opt/_learning_rate", "opt/_variables/w", ["opt/_iterations"]),
        ("opt/hyperparams/b2", "opt/inner_state/trace/w", []),
        ("beta2_power", "w/Adam", []),
    ],
    ids=["torch", "keras", "optax", "tf1"],
)
def test_cast_leaves_an_optimizers_scalars_exact(scalar, slot, others):
    state = dict.fromkeys([scalar, "scale", *others], np.array(1001, np.float32))
    state |= dict.fromkeys([slot, "w"], np.full(2, 1001, np.float32))
    if scalar.startswith("opt/"):
        flat, state = state, {}
        for name, value in flat.items():
            *path, leaf = name.split("/")
            functools.reduce(lambda at, part: at.setdefault(part, {}), path, state)[leaf] = value
    checkpoint.save("m", state)
    checkpoint.edit("m", "out", cast="bfloat16")
    with checkpoint.load_checkpoint("out") as out:
        assert out.get_tensor(scalar).dtype == np.float32 and out.get_tensor(scalar) == 1001
        assert {out.get_tensor(name).dtype.name for name in (slot, "w", "scale")} == {"bfloat16"}
    checkpoint.edit("m", "asked", cast={scalar: "bfloat16"})
    assert float(checkpoint.load_variable("asked", scalar)) == 1000
    loaded = checkpoint.load("m", [slot, scalar, "scale"], dtype="bfloat16")
    assert [float(one.max()) for one in loaded.values()] == [1000, 1001, 1000]
    assert float(checkpoint.load("m", scalar, dtype="bfloat16")[scalar]) == 1000


def test_cast_leaves_the_scalars_of_an_optimizer_that_was_saved_by_itself():
    slots = {"step": np.array(1001, np.float32), "exp_avg": np.full(2, 1001, np.float32)}
    checkpoint.save("m", {"state": {0: slots}, "param_groups": [{"params": [0]}]})
    checkpoint.edit("m", "out", cast="bfloat16")
    names = ["state/0/step", "state/0/exp_avg"]
    for loaded in checkpoint.load("out", names), checkpoint.load("m", names, dtype="bfloat16"):
        assert [float(one.max()) for one in loaded.values()] == [1001, 1000]


def test_cast_leaves_pythons_floats_exact():
    options = {"lr": 0.001, "betas": (0.9, 0.999), "best": 1e30}
    checkpoint.save("m", {"model": {"w": np.ones(2, np.float32)}, "options": options})
    checkpoint.edit("m", "out", cast="float16")
    tree = checkpoint.load_tree("out")
    assert tree["model"]["w"].dtype == np.float16 and tree["options"] == options
    checkpoint.save("loaded", checkpoint.load("m", dtype="float16"))
    assert not checkpoint.diff("out", "loaded").differences


@pytest.mark.parametrize("path", ["m", "m.pt"])
def test_a_cast_on_loading_leaves_pytorchs_step_exact(path):
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.Adam([weight := torch.nn.Parameter(torch.ones(2))])
    weight.sum().backward()
    optimizer.step()
    optimizer.state[weight]["step"].fill_(1001)
    state = {"weight": weight, "optimizer": optimizer.state_dict()}
    torch.save(state, path) if path.endswith(".pt") else checkpoint.save(path, state)
    loaded = checkpoint.load(path, dtype="bfloat16")
    assert [float(value) for key, value in loaded.items() if "step" in key] == [1001]
    assert {value.dtype.name for key, value in loaded.items() if "exp_avg" in key} == {"bfloat16"}


@pytest.mark.parametrize(
    ("dtype", "value"), [("float8_e4m3fn", 500), ("float8_e4m3fn", np.inf), ("float4_e2m1fn", 9)]
)
def test_cast_refuses_what_a_type_cannot_hold(dtype, value):
    checkpoint.save("m", {"w": np.float32([1, value])})
    assert f"which {dtype} cannot" in error("edit", "m", "out", "--cast", dtype)


def build(tf, tree, scale):
    return {
        name: module(tf, **build(tf, value, scale))
        if isinstance(value, dict)
        else tf.Variable(value * scale)
        for name, value in tree.items()
    }


def assert_restores(tf, prefix, tree):
    """TensorFlow uses every value, fills every variable, and would save under the same keys."""
    fresh = tf.train.Checkpoint(**build(tf, tree, 0))
    fresh.read(prefix).assert_consumed()
    expected = tf_load(tf, tf.train.Checkpoint(**build(tf, tree, 1)).write("expected"))
    for found in (tf_load(tf, fresh.write("restored")), tf_load(tf, prefix)):
        assert_identical(found | {GRAPH: expected[GRAPH]}, expected)


@pytest.mark.parametrize(
    ("edits", "tree"),
    [
        (["--rename", "^enc/", "encoder/"], {"encoder": {"w": W, "b": B}, "head": {"h": H}}),
        (["--rename", "/w/", "/kernel/"], {"enc": {"kernel": W, "b": B}, "head": {"h": H}}),
        (["--rename", "^enc/", "a/b/"], {"a": {"b": {"w": W, "b": B}}, "head": {"h": H}}),
        (["--rename", "^enc/", ""], {"w": W, "b": B, "head": {"h": H}}),
        (["--rename", "^", "m/"], {"m": {"enc": {"w": W, "b": B}, "head": {"h": H}}}),
        (["--rename", "^head/", "enc/"], {"enc": {"w": W, "b": B, "h": H}}),
        (["--rename", "^head/h", "enc/h"], {"enc": {"w": W, "b": B, "h": H}}),
        (["--rename", "^enc/(?!w)", "x/"], {"enc": {"w": W}, "x": {"b": B}, "head": {"h": H}}),
        (
            ["--rename", r"^(\w+)/(\w+)/", r"\2/\1/"],
            {"w": {"enc": W}, "b": {"enc": B}, "h": {"head": H}},
        ),
        (["--rename", "^enc/", "a.Sb..c/"], {"a/b.c": {"w": W, "b": B}, "head": {"h": H}}),
        (["--drop", "^head/"], {"enc": {"w": W, "b": B}}),
        (["-s", "/w$", "--rename", "^enc", "head"], {"head": {"w": W}}),
        (["--drop", "/h$", "--rename", "^enc/b", "head/h"], {"enc": {"w": W}, "head": {"h": B}}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_the_edited_model_restores(tf, edits, tree):
    tf.train.Checkpoint(**build(tf, {"enc": {"w": W, "b": B}, "head": {"h": H}}, 1)).write("m")
    run("edit", "m", "out", *edits)
    assert_restores(tf, "out", tree)


def test_renames_that_the_graph_cannot_follow(tf):
    tf.train.Checkpoint(enc=module(tf, w=W, b=B)).write("m")
    assert "collide" in error("edit", "m", "out", "--rename", "/w/", "/b/")
    assert f"also drop {GRAPH}" in error("edit", "m", "out", "--rename", VALUE, "")
    run("edit", "m", "out", "--rename", VALUE, "", "--drop", GRAPH)
    assert_identical(tf_load(tf, "out"), {"enc/w": W, "enc/b": B})


def test_a_table_moves_and_goes_as_a_whole(tf):
    def table():
        return tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)

    old, new = table(), table()
    old.insert(["a"], tf.constant([5], tf.int64))
    tf.train.Checkpoint(t=old, w=tf.Variable(W)).write("m")
    run("edit", "m", "out", "--rename", "^t/", "vocabulary/", "--drop", "^w/")
    tf.train.Checkpoint(vocabulary=new).read("out").assert_consumed()
    assert new.lookup(tf.constant("a")) == 5
    assert "stay or go together" in error("edit", "m", "other", "--drop", "keys")


def with_slots(tf, scale):
    model, optimizer = module(tf, w=W * scale, b=B * scale), tf.compat.v1.train.AdamOptimizer()
    optimizer.apply_gradients([(tf.ones_like(v) * scale, v) for v in (model.w, model.b)])
    return model, optimizer


def test_slots_follow_their_variable_and_optimizer(tf):
    model, optimizer = with_slots(tf, 1)
    tf.train.Checkpoint(model=model, opt=optimizer).write("m")
    run("edit", "m", "out", "--rename", "^model/", "net/", "--rename", "^opt/", "train/adam/")
    net, adam = with_slots(tf, 0)
    root = tf.train.Checkpoint(net=net, train=module(tf, adam=adam))
    root.read("out").assert_consumed()
    assert np.array_equal(adam.get_slot(net.w, "m"), optimizer.get_slot(model.w, "m"))
    assert sorted(tf_load(tf, root.write("again"))) == sorted(tf_load(tf, "out"))


def test_stripping_slots(tf):
    model, optimizer = with_slots(tf, 1)
    tf.train.Checkpoint(model=model, opt=optimizer).write("m")
    run("edit", "m", "out", "--strip-optimizer")
    assert_restores(tf, "out", {"model": {"w": model.w.numpy(), "b": model.b.numpy()}})
    for edits in (["--strip-optimizer"], ["--drop", "OPTIMIZER_SLOT"], ["--drop", "^model/b/"]):
        run("edit", "m", "out", "-f", *edits)
        fresh, adam = with_slots(tf, 0)
        tf.train.Checkpoint(model=fresh, opt=adam).read("out").expect_partial()
        assert np.array_equal(fresh.w, model.w)


def test_a_model_that_is_called_optimizer_is_not_stripped(tf):
    tf.train.Checkpoint(optimizer=module(tf, w=W, iter=B, learning_rate=H)).write("m")
    assert "no optimizer state" in error("edit", "m", "out", "--strip-optimizer")


@pytest.mark.parametrize(
    ("edits", "name"),
    [
        (["--strip-optimizer"], "model"),
        (["-s", "^model/"], "model"),
        (["--strip-optimizer", "--rename", "^model/", "net/"], "net"),
        (["--rename", "^model/", "net/"], "net"),
    ],
)
def test_keras_weights_survive(tf, keras_checkpoint, edits, name):
    prefix, weights = keras_checkpoint
    run("edit", prefix, "out", *edits)
    model = keras_model(tf, 2)
    status = tf.train.Checkpoint(**{name: model}).read("out").expect_partial()
    assert_identical(dict(enumerate(model.get_weights())), dict(enumerate(weights)))
    if "--strip-optimizer" in edits:
        status.assert_consumed()
        plain = tf.train.Checkpoint(**{name: model}).write("plain")
        assert sorted(tf_load(tf, "out")) == sorted(tf_load(tf, plain))


def test_keras_weights_are_not_dropped_by_accident(tf, keras_checkpoint):
    assert "model's weight 'net/" in error(
        "edit", keras_checkpoint[0], "out", "--drop", "^optimizer"
    )
    run("edit", keras_checkpoint[0], "out", "--drop", "^net/head/")
    assert len(tf_load(tf, "out")) == len(tf_load(tf, keras_checkpoint[0])) - 2


def test_weights_that_only_the_optimizer_reaches_survive(tf):
    optimizer = tf.keras.optimizers.Adam()
    model = keras_model(tf, 1, optimizer)
    tf.train.Checkpoint(optimizer=optimizer).write("m")
    run("edit", "m", "out", "--strip-optimizer")
    kept = [value for key, value in sorted(tf_load(tf, "out").items()) if key != GRAPH]
    assert_identical(dict(enumerate(kept)), dict(enumerate(model.get_weights())))


def test_stripping_by_name(tf):
    model = ["w", "w/ExponentialMovingAverage", "global_step", "norm/Momentum", "s/x"]
    state = ["w/Adam", "w/Adam_1", "s/s/x/RMSProp", "w_slot_vr", "beta1_power", "training/SGD/iter"]
    checkpoint.save("m", dict.fromkeys(model + state, W))
    run("edit", "m", "out", "--strip-optimizer")
    assert sorted(tf_load(tf, "out")) == sorted(model)


@pytest.mark.parametrize("dropping", [["--drop", "adam_[mv]$"], ["--strip-optimizer"]])
def test_shrinking_and_renaming_bert(tf, corpus, dropping):
    source = corpus / "v2-bert-tf1/bert_model.ckpt"
    run("edit", source, "out", *dropping, "--rename", "^bert/", "encoder/")
    expected = {
        name.replace("bert/", "encoder/"): value
        for name, value in tf_load(tf, source).items()
        if "adam_" not in name
    }
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variables = {name: tf.Variable(np.zeros_like(value)) for name, value in expected.items()}
        tf.compat.v1.train.Saver(variables).restore(session, "./out")
        assert_identical(session.run(variables), expected)


@pytest.mark.parametrize("folder", ["sm-basic-pitch", "tf2-keras-lso-2.2"])
def test_stripping_keras_2_checkpoints(tf, corpus, folder):
    run("edit", corpus / folder, "out", "--strip-optimizer")
    before = tf_load(tf, report("inspect", corpus / folder)["prefix"])
    expected = {key: value for key, value in before.items() if "optimizer" not in key}
    assert_identical(tf_load(tf, "out") | {GRAPH: before[GRAPH]}, expected)
    graph = checkpoint.load_checkpoint("out").object_graph()
    assert {one.checkpoint_key for one in graph.attributes()} == expected.keys() - {GRAPH}


def test_average(tf, tensors):
    runs = []
    for seed in range(3):
        ours = {"embedding": noise(300, 70, seed=seed), "step": np.array(seed), "words": [b"x"] * 3}
        ours |= {"near_max": np.float16([60000, 65504]), "huge": np.array(1.7e308)}
        ours["half"] = np.array([256, 1, 1][seed], ml_dtypes.bfloat16)
        runs.append(tensors | ours | {"words": np.array([b"%d" % seed] * 3, object)})
        checkpoint.save(f"m{seed}", runs[-1], metadata={"seed": seed}, max_shard_size=9999 << seed)
    stacked = np.array([one["embedding"] for one in runs], np.float64)
    run("average", "m0", "m1", "m2", "-o", "out")
    means = {"embedding": stacked.mean(0).astype("f4"), "half": np.array(86, ml_dtypes.bfloat16)}
    assert_identical(tf_load(tf, "out"), runs[-1] | means)
    assert report("inspect", "out")["metadata"] == {"seed": 2}
    run("average", "m0", "m1", "-w", 1, "-w", 3, "-o", "out", "--force")
    weighted = np.average(stacked[:2], 0, [1, 3]).astype("f4")
    assert np.array_equal(tf_load(tf, "out")["embedding"], weighted)


def test_an_averaged_model_restores(tf):
    for scale in (1, 3):
        tf.train.Checkpoint(**build(tf, {"enc": {"w": W.round()}}, scale)).write(f"m{scale}")
    run("average", "m1", "m3", "-o", "out")
    assert_restores(tf, "out", {"enc": {"w": W.round() * 2}})


def test_average_refuses_unlike_checkpoints():
    checkpoint.save("a", {"w": W})
    unlike = {"lacks it": {"v": W}, "missing": {"w": W, "v": W}, "float32 [2, 3]": {"w": W.T}}
    for cause, tensors in unlike.items():
        checkpoint.save("b", tensors)
        assert cause in error("average", "a", "b", "-o", "out")
    assert "two or more" in error("average", "a", "-o", "out")
    assert "2 weights" in error("average", "a", "a", "-w", 1, "-o", "out")
    assert not os.path.exists("out.index")


@pytest.mark.parametrize("weight", [1e308, 5e-324])
def test_only_the_ratio_of_weights_counts(weight):
    sources = [checkpoint.save(f"m{n}", {"w": np.float32([n + 0.25])}) for n in (2, 4)]
    checkpoint.average(sources, "mean", weights=[weight, weight])
    assert checkpoint.load("mean")["w"] == 3.25


def test_a_pattern_for_the_optimizer_spares_the_weights_stored_under_it(keras_checkpoint):
    prefix, weights = keras_checkpoint
    checkpoint.edit(prefix, "half", cast={"optimizer": "float16"})
    left = checkpoint.describe("half", exclude=["optimizer", GRAPH]).tensors
    assert [info.dtype.name for info in left] == ["float32"] * len(weights)
    checkpoint.edit(prefix, "rounded", cast="float16")
    found = checkpoint.diff(prefix, "rounded", exclude="optimizer", ignore_dtype=True)
    assert "net/head/kernel" in [one.readable_name for one in found.differences]


def test_a_part_keeps_the_weights_that_it_shares_with_another(tf):
    words = tf.train.Checkpoint(table=tf.Variable(3.0))
    parts = {name: tf.train.Checkpoint(words=words, w=tf.Variable(1.0)) for name in ("a", "b")}
    tf.train.Checkpoint(**parts).write("m")
    run("edit", "m", "out", "--select", "^b/")
    part = tf.train.Checkpoint(words={"table": tf.Variable(0.0)}, w=tf.Variable(0.0))
    tf.train.Checkpoint(b=part).read("out").assert_existing_objects_matched().expect_partial()
    assert part.words["table"].numpy() == 3
    assert "also 'b/words/table'" in error("edit", "m", "other", "--drop", "^a/")
    run("edit", "m", "other", "--drop", "words")
    assert checkpoint.load_tree("other") == {"a": {"w": 1}, "b": {"w": 1}}
