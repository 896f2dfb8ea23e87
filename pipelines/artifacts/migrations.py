from xdeepfm.pipelines.artifacts.manifests import (
    dataset_fingerprint_parts as dataset_fingerprint_parts,
)
from xdeepfm.pipelines.artifacts.manifests import day_size_unit as day_size_unit
from xdeepfm.pipelines.artifacts.manifests import upgrade_vocabulary as upgrade_vocabulary

__all__ = ["dataset_fingerprint_parts", "day_size_unit", "upgrade_vocabulary"]
