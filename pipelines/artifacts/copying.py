"""`xdeepfm copy`, which writes a model that needs no other folder."""

import logging

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.bundle import Bundle, find_bundle, registry_of
from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.storage.lock import Lock

log = logging.getLogger(__name__)


def copy_model(model_url: str, folder: str) -> None:
    """Writes the model at a URL to a folder that has none, as a whole bundle with its lookups."""
    bundle = find_bundle(model_url)
    _refuse_used_folder(folder)
    owned.RUN.take(folder)
    with Lock(folder):
        _refuse_used_folder(folder)
        copy_with_lookups(bundle, registry_of(bundle.url) or bundle.run_url, folder)
    log.info("Copied %s to %s", bundle.url, RunFolder(folder).model_url)


def copy_with_lookups(bundle: Bundle, output: str, folder: str) -> None:
    """Copies a bundle, and first the lookups in `output`, so that a copied bundle can score."""
    if bundle.settings().data.has_lookups and (lookups := StoredLookups.read(folder_in(output))):
        with lookups.installed(folder_in(folder)):
            pass
    bundle.copy_to(RunFolder(folder).model_url)


def _refuse_used_folder(folder: str) -> None:
    manifests = (
        storage.join(url, storage.MANIFEST) for url in (folder, RunFolder(folder).model_url)
    )
    has_checkpoints = any(checkpoints.steps() for checkpoints in CheckpointSet.all_in(folder))
    if any(map(storage.exists, manifests)) or has_checkpoints or Registry(folder).names():
        raise UserError(f"{folder} holds a model already. Copy to a new folder.")
