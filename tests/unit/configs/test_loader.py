import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import ROOT

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.loader import dump_config, preset_names
from xdeepfm.configs.models import MODELS
from xdeepfm.configs.schema import OPERATIONAL_TRAIN_KEYS, Aggregate, Config, Feature, Join
from xdeepfm.configs.stored import STORED_DEFAULTS
from xdeepfm.configs.syntax import leaves
from xdeepfm.model.registry import network_class
from xdeepfm.pipelines.config import load_config


def written(tmp_path, text):
    (tmp_path / "my.yaml").write_text(text)
    return str(tmp_path / "my.yaml")


@pytest.mark.parametrize("preset", preset_names())
def test_a_saved_config_loads_again(preset, tmp_path):
    config = load_config(preset, ["train.dense.lr=1e-5"])
    assert load_config(written(tmp_path, dump_config(config))) == config


def test_every_network_is_a_model():
    files = {path.stem for path in (ROOT / "model/networks").glob("[a-z]*.py")}
    assert {network_class(name).__module__.rpartition(".")[2] for name in MODELS} == files


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "Did you mean 'train.epochs'"),
        ("epochs=3", "Did you mean 'train.epochs'"),
        ("features.user.knd=multi", "Did you mean 'features.user.kind'"),
        ("features.user.kind=categorial", "Did you mean 'categorical'"),
        ("model.name=xdepfm", "Did you mean 'xdeepfm'"),
        ("train.epochs=many", "train.epochs"),
        ("train.epochs=0", "train.epochs must be at least 1"),
        ("train.epochs=[1,2]", "train.epochs takes a single value"),
        ("train.dense.lr=nan", "train.dense.lr must be finite"),
        ("train=3", "train must hold"),
        ("train=null", "train"),
        ("train.epochs", "key=value"),
        ("model.cin.layers=[]", "model.cin.layers"),
        ("model.cin.layers=[8,-1]", "model.cin.layers must be at least 1"),
        ("model.cin.fields=[usr]", "Did you mean 'user'"),
        ("model.product=outer", "model.product does not apply to xdeepfm"),
        ("features.user.buckets=4", "features.user.buckets does not apply to a categorical"),
        ("features.price.encoding=edges", "features.price.edges is needed"),
        ("features.clicked.kind=categorical", "reads the label"),
        ("train.deep.l1=0.1", "applies only to ftrl"),
        ("train.table_sharding.user=rowwise", "Did you mean 'row_wise'"),
        ("data.split.valid=0.2", "all splits are given"),
        ("output=${nowhere}", "nowhere"),
    ],
)
def test_a_wrong_key_or_value_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_config("demo", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- a\n- b\n", "must hold `key: value`"),
        ("a: [1\n", "not valid YAML"),
        ("seed: 1\nseed: 2\n", "'seed' is set twice"),
        ("features:\n  a:\n", "features.a is empty"),
        ("storage: &a {s3: *a}\n", "nested"),
        ("seed: " + "[" * 5000 + "]" * 5000, "not valid YAML|nested"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_config(written(tmp_path, text))


def test_text_stays_text(tmp_path):
    text = "data: {positive: yes, missing: [007, 1.10]}\nfeatures:\n  no: {}\n  7: {column: 010}\n"
    config = load_config(
        written(tmp_path, text), ["data.separator=|", "data.train=*.csv", "data.negative=<=50K"]
    )
    assert (config.data.positive, config.data.missing) == (["yes"], ["007", "1.10"])
    assert (config.data.separator, config.data.train, config.data.negative) == (
        "|",
        ["*.csv"],
        ["<=50K"],
    )
    assert list(config.features) == ["no", "7"] and config.features["7"].column == "010"


def test_another_model_sheds_the_files_options_but_not_the_commands(tmp_path):
    path = written(tmp_path, "base: demo\nmodel: {name: xdeepfm, cin: {layers: [4]}}\n")
    assert load_config(path).model.cin.layers == [4]
    assert " cin:" not in dump_config(load_config(path, ["model.name=fm"]))
    with pytest.raises(UserError, match=r"model\.cin\.layers does not apply to fm"):
        load_config(path, ["model.cin.layers=[4]", "model.name=fm"])


def test_settings_for_one_model_apply_to_it_alone():
    rates = [
        load_config("frappe", overrides).train.deep.lr
        for overrides in ([], ["model.name=fm"], ["train.deep.lr=3"])
    ]
    assert rates == [0.01, load_config("demo").train.deep.lr, 3]


def test_a_feature_can_be_dropped():
    assert "user" not in load_config("demo", ["features.user=null"]).features


def test_secrets_are_not_saved():
    overrides = [
        "storage.s3.secret=hunter2",
        "storage.s3.anon=false",
        "spark.conf.fs.s3a.secret.key=hunter2",
        "output=ftp://me:hunter2@127.0.0.1/run",
    ]
    config = load_config("demo", overrides)
    assert config.storage == {"s3": {"secret": "hunter2", "anon": False}}
    assert "hunter2" not in dump_config(config) and "anon: false" in dump_config(config)


@pytest.mark.parametrize(
    "override",
    [
        'spark.conf.spark.executorEnv.FSSPEC_S3=\'{"secret": "hunter2"}\'',
        "spark.conf.spark.driver.extraJavaOptions=-Dproxy.pass=hunter2",
        "spark.conf.fs.azure.sas.logs.account.blob.core.windows.net=sv=1&sig=hunter2",
        "spark.conf.spark.some.new.option=hunter2",
        "storage.https.headers={X-Api: hunter2}",
        "data.train=https://127.0.0.1/a.csv?X-Amz-Signature=hunter2",
        "data.train=abfs://logs/a.csv?sv=1&sig=hunter2",
    ],
)
def test_a_secret_inside_a_value_is_not_saved(override, tmp_path):
    config = load_config("demo", [override, "spark.conf.spark.executor.memory=4g"])
    assert "hunter2" in str(config) and "hunter2" not in dump_config(config)
    saved = load_config(written(tmp_path, dump_config(config)))
    assert saved.spark.conf == {"spark.executor.memory": "4g"}


def test_a_dict_or_a_path_loads_as_a_file_does(tmp_path):
    path = Path(written(tmp_path, "base: demo\noutput: a\ntrain: {epochs: 3}\n"))
    tree = {"base": "demo", "output": Path("a"), "train": {"epochs": np.int64(3)}}
    assert load_config(tree, ["seed=1"]) == load_config(path, ["seed=1"]) != load_config(path)
    with pytest.raises(UserError, match="only text, numbers"):
        load_config({"output": print})
    with pytest.raises(UserError, match="as a list"):
        load_config("demo", "seed=1")


def test_every_key_has_a_meaning_for_artefacts_that_lack_it():
    """A new key needs a line in stored_defaults.yaml: the behaviour from before it existed."""
    listed = dict(leaves(yaml.safe_load(STORED_DEFAULTS.read_text())))
    today = dataclasses.asdict(Config())
    stored = {name: today[name] for name in ("seed", "data", "dataset", "model", "train")}
    for name, section in (("feature", Feature()), ("join", Join()), ("aggregate", Aggregate())):
        stored[name] = dataclasses.asdict(section)
    never_stored = {"dataset.url", *(f"train.{key}" for key in OPERATIONAL_TRAIN_KEYS)}
    keys = [key for key, _ in leaves(stored) if ".".join(key.split(".")[:2]) not in never_stored]
    assert [key for key in keys if key not in listed] == []


def test_the_reference_is_up_to_date():
    reference = runpy.run_path(str(ROOT / "docs/reference.py"))["reference"]
    assert (ROOT / "docs/config.md").read_text() == reference(), "run `make docs`"


def test_a_rate_of_ones_own_is_not_mixed_with_the_defaults_that_were_tuned_for_another():
    usual, own = (
        load_config("demo", ["model.name=lr", *words]).train.wide
        for words in ([], ["train.wide.lr=0.05"])
    )
    assert usual.lr > 1 and usual.damping == 20
    assert (own.lr, own.damping, own.prior) == (0.05, 0, 10)


def test_a_linear_model_of_many_features_takes_smaller_steps():
    def rate(count):
        features = {f"f{number}": {} for number in range(count)}
        return load_config({"features": features, "model": {"name": "lr"}}).train.wide.lr

    assert [rate(3), rate(10), rate(60)] == [1.5, 1.5, 0.25]
