"""Loads a config and checks all of it, with the feature kinds' and the formats' own checks."""

from collections.abc import Sequence

from xdeepfm.configs import checks, own_models
from xdeepfm.configs.loader import ConfigSource, read_config
from xdeepfm.configs.schema import Config, Data, Mlflow
from xdeepfm.configs.tasks import check_tasks
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.checks import check_lookups, check_reading


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """The checked config for a YAML file, a preset's name or a dict, after the overrides."""
    config = read_config(source, overrides)
    _fit_sequences_to_aggregates(config)
    check_config(config)
    return config


def _fit_sequences_to_aggregates(config: Config) -> None:
    for name, feature in config.features.items():
        source = config.data.aggregates.get(feature.column or name)
        if feature.kind == "sequence" and source and feature.max_length is None:
            feature.max_length = source.length


def config_to_run(source: Config | ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """A config for one run, with its storage options in force. A program may have changed it."""
    if isinstance(source, Config):
        config = source
        check_config(config)
    else:
        config = load_config(source, overrides)
    checks.require(
        not config.sweep,
        "The config describes a sweep. Run it with `xdeepfm sweep`, or add 'sweep=[]'.",
    )
    storage.configure(config.storage)
    return config


def check_config(config: Config) -> None:
    checks.check_limits(config)
    checks.require(bool(config.output.strip()), "output is empty. Name a folder for the run.")
    checks.require(
        bool(config.mlflow.uri) or config.mlflow == Mlflow(),
        "mlflow.experiment needs mlflow.uri, the address of the server.",
    )
    check_data(config.data)
    checks.check_feature_count(len(config.features))
    check_tasks(config.tasks, config.data)
    encoder = Encoder(config.features, config.tasks)
    encoder.check(config.data.label)
    check_lookups(config.data, encoder)
    checks.check_model(config.model, config.features)
    checks.check_sharing(config.model, bool(config.tasks))
    if own_models.can_be_checked(config.model.name):
        own_models.read_options(own_models.import_class(config.model.name), config.model.options)
    owners = {name: kind.table(name) for name, kind in encoder.kinds.items()}
    checks.check_training(config.train, owners)
    checks.check_ranking(config.data, config.train.monitor, config.retrain.gate)
    hidden = config.train.hide_features or []
    checks.require_features(hidden, "train.hide_features", config.features)
    for name in hidden:
        checks.require(
            name in encoder.id_features(),
            f"train.hide_features: {name!r} has no vocabulary of ids, so none is ever unknown.",
        )
    slices = config.report.slices or []
    checks.require_features(slices, "report.slices", config.features)
    for name in slices:
        checks.require(
            encoder.kinds[name].can_slice(name),
            f"report.slices: {name!r} has neither a vocabulary nor buckets to slice by.",
        )


def check_data(data: Data) -> None:
    check_reading(data, "data")
    checks.check_data(data)
