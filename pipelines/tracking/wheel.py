"""Packs the running xdeepfm as a wheel, so that a model carries the code that scores it."""

import base64
import hashlib
import os
import zipfile
from importlib import metadata, resources
from pathlib import Path

_PACKAGES = ("configs", "jobs", "model", "pipelines")
# Not every YAML file, since users keep configs of their own in a checkout.
_PATTERNS = ("**/*.py", "**/*.[ch]", "**/*.html", "presets/*.yaml", "stored_defaults.yaml")
_WHEEL = "Wheel-Version: 1.0\nGenerator: xdeepfm\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


class Wheel:
    def __init__(self) -> None:
        self._installed = metadata.distribution("xdeepfm")
        self._files = {
            "xdeepfm/storage.py": (resources.files("xdeepfm") / "storage.py").read_bytes()
        }
        for package in _PACKAGES:
            folder = Path(str(resources.files(f"xdeepfm.{package}")))
            for path in sorted(path for pattern in _PATTERNS for path in folder.glob(pattern)):
                self._files[f"xdeepfm/{package}/{path.relative_to(folder)}"] = path.read_bytes()
        digest = hashlib.sha256(_record(self._files).encode()).hexdigest()[:12]
        # PyPI takes no version with a `+`, so no package there can ever match this one.
        self.version = f"{self._installed.version.partition('+')[0]}+source{digest}"

    def write(self, folder: str) -> None:
        info = f"xdeepfm-{self.version}.dist-info"
        described = {"METADATA": self._metadata(), "WHEEL": _WHEEL}
        for name in ("entry_points.txt", "licenses/LICENSE"):
            described[name] = self._installed.read_text(name) or ""
        files = self._files | {
            f"{info}/{k}": text.encode() for k, text in described.items() if text
        }
        files[f"{info}/RECORD"] = f"{_record(files)}{info}/RECORD,,\n".encode()
        os.makedirs(folder, exist_ok=True)
        path = os.path.join(folder, f"xdeepfm-{self.version}-py3-none-any.whl")
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)

    def _metadata(self) -> str:
        lines = ["Metadata-Version: 2.1", "Name: xdeepfm", f"Version: {self.version}"]
        for key in ("Requires-Python", "Provides-Extra"):
            lines += [f"{key}: {value}" for value in self._installed.metadata.get_all(key) or ()]
        lines += [f"Requires-Dist: {value}" for value in self._installed.requires or ()]
        return "\n".join(lines) + "\n"


def _record(files: dict[str, bytes]) -> str:
    """Returns the lines of a wheel's RECORD: each file's name, hash and size."""
    lines = []
    for name, content in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        lines.append(f"{name},sha256={digest},{len(content)}\n")
    return "".join(lines)
