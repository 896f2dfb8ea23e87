"""The messages for a CUDA build that finds no GPU."""

import pytest

from xdeepfm.configs.errors import JobError
from xdeepfm.pipelines.runtime import extras


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (
            "550.54.15\\n550.54.15",
            r"driver is version 550.54.15.*580 or later. Upgrade the driver.$",
        ),
        ("580.65.06", "Check CUDA_VISIBLE_DEVICES"),
        ("Failed to initialize NVML: Driver/library version mismatch", "does not work.*mismatch"),
        (None, "needs fbgemm-gpu-cpu"),
    ],
)
def test_the_driver_is_named(answer, message, tmp_path, monkeypatch):
    if answer:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{answer}\\n'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(extras, "_fbgemm_builds", lambda: {"fbgemm-gpu": "1.8.0"})
    with pytest.raises(JobError, match=message):
        extras.check_fbgemm(has_gpu=False)
