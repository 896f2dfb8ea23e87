"""The keys under `tasks`."""

from dataclasses import dataclass

from xdeepfm.configs.schema.option import option

MAX_TASKS = 32


@dataclass
class Task:
    label: str | None = option(None, "The column to predict. Null takes the task's name.")
    kind: str = option("binary", "A probability, or a number.", choices=("binary", "regression"))
    weight: float = option(1.0, "Of its loss, where that of `data.label` has 1.", above=0)
    given: str | None = option(
        None, "The outcome that must come first: `data.label`'s column, or another binary task."
    )
    positive: list[str] | None = option(None, "As `data.positive`.")
    negative: list[str] | None = option(None, "As `data.negative`.")
    threshold: float | None = option(None, "As `data.threshold`.")

    @property
    def is_binary(self) -> bool:
        return self.kind == "binary"
