"""A folder's manifest: written last, so that the folder is whole once it is there."""

from dataclasses import dataclass

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import migrations
from xdeepfm.pipelines.storage import MANIFEST, DamagedError, Json

DELETE_IT = "Delete it, and run the command again."


def read_record(url: str, remedy: str = DELETE_IT) -> Json:
    """Reads a JSON file that the product wrote. `remedy` says what to do if it is damaged."""
    try:
        return storage.read_json(url)
    except DamagedError as error:
        raise DamagedError(f"{error}. {remedy}") from None


@dataclass(frozen=True)
class ManifestFormat:
    kind: str
    version: int  # migrations.py has the steps up from each earlier one

    def write(self, folder: str, content: Json) -> None:
        """One small file is replaced whole, which is atomic on a disk and on an object store."""
        header = {"kind": self.kind, "format_version": self.version}
        storage.write_json(storage.join(folder, MANIFEST), header | content)

    def read(self, folder: str, remedy: str = DELETE_IT) -> Json | None:
        """The content, as today's version has it, or None if the folder is not whole."""
        if not storage.exists(storage.join(folder, MANIFEST)):
            return None
        content = read_record(storage.join(folder, MANIFEST), remedy)
        if not isinstance(content, dict) or content.pop("kind", None) != self.kind:
            raise DamagedError(f"{folder} is not an xdeepfm {self.kind}.")
        version = content.pop("format_version", None)
        upgrades = migrations.MANIFESTS.get(self.kind, {})
        if version not in (self.version, *upgrades):
            raise UserError(
                f"{folder} has {self.kind} format {version}, and this xdeepfm reads up to "
                f"{self.version}. Upgrade xdeepfm."
            )
        for earlier in range(version, self.version):
            content = upgrades[earlier](content)
        return content
