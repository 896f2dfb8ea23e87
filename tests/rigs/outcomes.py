"""A log with several outcomes and a history, whose true rates are known."""

import re

import numpy as np
from support import ROOT

OWN_MODEL = "my_models:GatedDNN"
ITEMS = 40
CONFIG = {
    "data": {"label": "clicked", "group": "user", "ids": ["row"], "keep_negatives": 0.5},
    "features": {
        "user": {},
        "item": {},
        "history": {"kind": "sequence", "target": "item", "max_length": 5},
    },
    "tasks": {
        "like": {"label": "liked", "given": "clicked", "weight": 0.5},
        "watch": {"label": "watch_ms", "kind": "regression", "given": "clicked"},
        "skip": {"label": "skipped", "positive": "Skipped"},
    },
    "model": {
        "dnn": {"layers": [16], "dropout": 0, "activation": "silu"},
        "cin": {"layers": [6, 4]},
    },
    "train": {
        "device": "cpu",
        "epochs": 2,
        "batch_size": 251,
        "deep": {"eps": 1e-3, "init": 0.1},
        "wide": {"eps": 1e-3},
    },
}


def outcome_rows(count, seed, first_item=0):
    """`liked` is empty without a click, and for a third of clicks. `skipped` goes with no click."""
    draw, rows = np.random.default_rng(seed), []
    for number in range(count):
        user, item = draw.integers(20), first_item + draw.integers(ITEMS)
        history = first_item + draw.choice(ITEMS, draw.integers(0, 8), replace=False)
        if len(history) and draw.random() < 0.4:
            item = draw.choice(history[-5:])
        clicked = draw.random() < (0.7 if item in history[-5:] else 0.1)
        liked = draw.random() < (0.8 if item % 2 else 0.2)
        skipped = draw.random() < (0.05 if clicked else 0.8 if user % 2 else 0.3)
        rows.append({
            "row": f"{seed}-{number}", "user": f"u{user}", "item": f"i{item}",
            "history": "|".join(f"i{each}" for each in history), "clicked": int(clicked),
            "liked": int(liked) if clicked and draw.random() < 2 / 3 else "",
            "watch_ms": round(draw.gamma(9, 1000 + 100 * user)) if clicked else 0,
            "skipped": draw.choice(["Skipped" if skipped else "stayed", "NA"], p=[0.9, 0.1]),
        })  # fmt: skip
    return rows


def write_own_model(folder):
    """The example in the docs, as it stands there."""
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL
    )
    (folder / "my_models.py").write_text(code)
