"""Loads a config and checks all of it, including what only the feature kinds and formats know."""

from collections.abc import Sequence

from xdeepfm.configs import checks, own_models
from xdeepfm.configs.loader import ConfigSource, read_config
from xdeepfm.configs.periods import Periods
from xdeepfm.configs.schema import Config, Mlflow, Report, Train
from xdeepfm.configs.tasks import check_blend, check_tasks, label_columns
from xdeepfm.configs.validation import check_limits
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.plan import check_lookups, check_reading


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Returns the checked config for a YAML file, a preset's name or a dict, after overrides."""
    config = read_config(source, overrides, _import_own_model)
    _fit_sequences_to_aggregates(config)
    check_config(config)
    return config


def config_to_run(source: Config | ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Returns the checked config for a single run, and puts its storage options into effect.

    A `Config` object is checked again, because the caller may have changed it.
    """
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
    check_limits(config)
    checks.require(bool(config.output.strip()), "output is empty. Name a folder for the run.")
    checks.require(
        bool(config.mlflow.uri) or config.mlflow == Mlflow(),
        "mlflow.experiment needs mlflow.uri, the address of the server.",
    )
    check_reading(config.data, "data")
    checks.check_data(config.data)
    checks.check_feature_count(len(config.features))
    check_tasks(config.tasks, config.data)
    check_blend(config)
    encoder = Encoder(config.features, config.tasks)
    encoder.check(config.data.label)
    checks.check_position(config.data, encoder.columns() | label_columns(config.tasks))
    check_lookups(config.data, encoder)
    checks.check_model(config.model, config.features)
    checks.check_sharing(config.model, bool(config.tasks))
    if own_models.can_import_class(config.model.name):
        own_models.read_options(_import_own_model(config.model.name), config.model.options)
    owners = {name: kind.table(name) for name, kind in encoder.kinds.items()}
    checks.check_training(config.train, owners)
    checks.check_ranking(config.data, config.train, config.retrain.gate)
    Periods.of(config.retrain.period)  # refuses a period that does not divide a day
    _check_hidden_features(config.train, encoder)
    _check_slices(config.report, encoder)


def _import_own_model(name: str) -> type:
    from xdeepfm.model.own_models import import_class  # imports torch, which Spark jobs may lack

    return import_class(name)


def _fit_sequences_to_aggregates(config: Config) -> None:
    """Gives a sequence with no `max_length` the length of the aggregate that it reads."""
    for name, feature in config.features.items():
        aggregate = config.data.aggregates.get(feature.column or name)
        if feature.kind == "sequence" and aggregate and feature.max_length is None:
            feature.max_length = aggregate.length


def _check_hidden_features(train: Train, encoder: Encoder) -> None:
    names = train.hide_features or []
    checks.require_features(names, "train.hide_features", encoder.kinds)
    for name in names:
        checks.require(
            name in encoder.id_features(),
            f"train.hide_features: {name!r} has no vocabulary of ids, so none is ever unknown.",
        )


def _check_slices(report: Report, encoder: Encoder) -> None:
    names = report.slices or []
    checks.require_features(names, "report.slices", encoder.kinds)
    for name in names:
        checks.require(
            encoder.kinds[name].can_slice(name),
            f"report.slices: {name!r} has neither a vocabulary nor buckets to slice by.",
        )
