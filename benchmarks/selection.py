"""Adds ten columns of noise to UCI Adult, and measures what `xdeepfm select` drops and loses."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml
from harness import verdict

import xdeepfm
from xdeepfm.pipelines.config import load_config

CARDINALITIES = (2, 10, 100, 1_000, 5_000, 20_000)


def write_with_noise(source: Path, target: Path, draw: np.random.Generator) -> dict[str, str]:
    """Copies a file with the noise after its last column, and returns each new column's kind."""
    lines = [line for line in source.read_text().splitlines() if "," in line]
    ids = {f"noise_id_{size}": draw.integers(size, size=len(lines)) for size in CARDINALITIES}
    numbers = {
        "noise_normal": draw.normal(size=len(lines)).round(4),
        "noise_uniform": draw.random(len(lines)).round(4),
        "noise_skewed": draw.lognormal(3, 2, len(lines)).round(2),
        "noise_count": draw.poisson(3, len(lines)),
    }
    rows = zip(lines, *ids.values(), *numbers.values(), strict=True)
    target.write_text("".join(", ".join(map(str, row)) + "\n" for row in rows))
    return dict.fromkeys(ids, "categorical") | dict.fromkeys(numbers, "numeric")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adult", type=Path, help="The folder with adult.data and adult.test.")
    source, draw = parser.parse_args().adult, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder, preset = Path(name), load_config("adult")
        for file in ("adult.data", "adult.test"):
            noise = write_with_noise(source / file, folder / file, draw)
        plain = {
            "base": "adult",
            "data": {
                "train": f"{folder}/adult.data",
                "test": f"{folder}/adult.test",
                "columns": [*(preset.data.columns or []), *noise],
            },
        }
        noisy = plain | {"features": {name: {"kind": kind} for name, kind in noise.items()}}
        (folder / "noisy.yaml").write_text(yaml.safe_dump(noisy, sort_keys=False))
        command = ["select", f"{folder}/noisy.yaml", f"output={folder}/run"]
        printed = subprocess.check_output([Path(sys.executable).with_name("xdeepfm"), *command])
        selected = yaml.safe_load(printed)
        auc = {
            title: xdeepfm.run(config | {"output": f"{folder}/{title}"}).metrics["test"]["auc"]
            for title, config in {"plain": plain, "noisy": noisy, "selected": selected}.items()
        }
    print("Test AUC:", ", ".join(f"{title} {value:.4f}" for title, value in auc.items()))
    print("Also dropped:", [name for name in preset.features if name not in selected["features"]])
    verdicts = [
        verdict("Noise columns kept", len(noise.keys() & selected["features"].keys()), most=0),
        verdict("Test AUC lost", max(auc["plain"], auc["noisy"]) - auc["selected"], most=0.001),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
