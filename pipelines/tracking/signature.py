"""A model's columns, as MLflow's signature. MLflow parses a request by it, before the model can."""

from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema

from xdeepfm.configs.schema import Config
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.plan import LookupPlan


def signature_of(bundle: Bundle) -> ModelSignature:
    """Ids are text, or pandas would make 1001 of `01001`, and floats of ids beside a null.

    Numbers and times may have any type, since MLflow's `double` refuses a column of integers.
    """
    config = bundle.settings()
    encoder, plan = Encoder(config.features), LookupPlan(config.data, bundle.lookups.joined)
    read = encoder.columns()
    lookups = plan.dependencies_of(read)
    keys = [key for lookup in lookups for key in lookup.keys]
    texts = {*keys, *_text_columns(config, encoder)}
    is_required = {name: name not in plan.outputs for name in [*read, *keys]}
    if any(lookup.reads_time for lookup in lookups):
        is_required.setdefault(str(config.data.time), False)
    for name in list(is_required):
        # `a.b` may come as a member of the column `a`, and MLflow drops a column it does not know.
        for at in (at for at, character in enumerate(name) if character == "." and at):
            is_required[name] = False
            is_required.setdefault(name[:at], False)
    inputs = [
        ColSpec("string" if name in texts else AnyType(), name, required)
        for name, required in is_required.items()
    ]
    outputs = [ColSpec("double", name) for name in (PROBABILITY, *config.tasks)]
    return ModelSignature(Schema(inputs), Schema(outputs))


def _text_columns(config: Config, encoder: Encoder) -> set[str]:
    """Returns those that hold ids, or a time whose format may need its leading zeros."""
    names = {str(config.data.time)} if "%" in (config.data.time_format or "") else set()
    for name, feature in config.features.items():
        is_number = feature.kind in ("numeric", "vector", "time")
        column = encoder.kinds[name].raw_column(name)
        if column and (not is_number or "%" in (feature.format or "")):
            names.add(column)
    return names
