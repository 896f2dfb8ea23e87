"""`xdeepfm explain`: chooses rows of the input, and lays their explanations out for a terminal."""

import contextlib
import logging
import sys
import textwrap
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

import numpy as np

from xdeepfm.configs.checks import require
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import CATALOG_FORMAT
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines.features.cells import ColumnContext, as_strings, single
from xdeepfm.pipelines.readers.records import Problems
from xdeepfm.pipelines.runtime.tables import text_table
from xdeepfm.pipelines.scoring import inputs
from xdeepfm.pipelines.scoring.explainer import Attribution, Explainer, Reading
from xdeepfm.pipelines.scoring.inputs import InputBatch
from xdeepfm.pipelines.scoring.predictor import Predictor

if TYPE_CHECKING:
    from xdeepfm.pipelines.scoring.query_input import ChosenQuery

log = logging.getLogger(__name__)
FIRST_ROWS = 3  # that are explained unless others are named
_ALL = range(1, sys.maxsize)
_VALUE_WIDTH, _BAR_WIDTH, _LINE_WIDTH = 28, 16, 100  # in characters


class ExplainedRow(TypedDict):
    """An `Explanation` with its place in the input, or else the reason why the row has none."""

    row: int  # counted from 1, as in the result of `predict`
    ids: dict[str, str | None]
    error: NotRequired[str]
    looked_up: NotRequired[dict[str, Any]]
    features: NotRequired[dict[str, Reading]]
    predictions: NotRequired[dict[str, Attribution]]


def parse_rows(text: str | None) -> list[range] | None:
    """Parses the value of `--rows`."""
    if text in (None, "all"):
        return [_ALL] if text else None
    spans = []
    for part in str(text).split(","):
        ends = [end.strip() for end in part.split("-", 1)]
        is_span = all(end.isdecimal() and len(end) < 19 for end in ends)
        require(
            is_span and 0 < int(ends[0]) <= int(ends[-1]),
            f"--rows cannot be {text!r}. Give numbers from 1 on, as in 7,20-25, or `all`.",
        )
        spans.append(range(int(ends[0]), int(ends[-1]) + 1))
    return spans


def explain_input(
    model: Predictor,
    source: str,
    chosen: Sequence[range] | None = None,
    format: str | None = None,
    query: "ChosenQuery | None" = None,
    max_rejected: float | None = None,
) -> Iterator[ExplainedRow]:
    """Yields the chosen rows in the input's order, and reads no further than the last of them."""
    require(
        max_rejected is None or query is not None,
        "--max-rejected applies only where data.sql runs. `explain` lists an unreadable row.",
    )
    spans = chosen or [range(1, FIRST_ROWS + 1)]
    explainer, last = Explainer(model), max(span[-1] for span in spans)
    seen = explained = 0
    with contextlib.closing(_read(model, source, format, query, max_rejected)) as batches:
        for name, data, records in batches:
            numbers = range(seen + 1, min(seen + len(records), last) + 1)
            wanted = [(at, n) for at, n in enumerate(numbers) if any(n in span for span in spans)]
            seen += len(records)
            if wanted:
                model.inputs.reject_label_leaks(records, name)
                model.encode(records, data)  # finds the unreadable rows
            for at, number in wanted:
                ids = {}
                for key in data.ids:
                    cell = records.columns[key].slice(at, 1)
                    cell, _ = single(cell, ColumnContext(key, data, Problems()))
                    ids[key] = as_strings(cell, key)[0].as_py()
                if at in records.problems:
                    yield ExplainedRow(row=number, ids=ids, error=records.problems[at])
                    continue
                explained += 1
                explanation = explainer.explain(records, model.with_model_settings(data), at)
                yield cast(ExplainedRow, {"row": number, "ids": ids, **explanation})
            if seen > last:
                break
    for warning in model.lookups.take_warnings().values():
        log.warning("%s", warning)
    if not seen or (chosen and seen < last < _ALL[-1]):
        asked = f", and --rows asks for row {last:,}" if seen else ""
        raise UserError(f"{redact(source)} has {seen:,} rows{asked}.")
    require(explained > 0, "None of these rows can be scored.")
    if chosen is None and seen > last:
        log.warning("Only the first %d rows are explained. Choose others with --rows.", last)


def _read(
    model: Predictor,
    source: str,
    format: str | None,
    query: "ChosenQuery | None",
    max_rejected: float | None,
) -> Generator[InputBatch, None, None]:
    if query or format == CATALOG_FORMAT:
        from xdeepfm.pipelines.scoring.spark import read_on_driver

        yield from read_on_driver(model, source, query, max_rejected)
    else:
        columns = model.inputs.columns_for_predict
        yield from inputs.read_input(source, format, model.config.data, columns)


def as_text(row: ExplainedRow, top: int) -> str:
    """Returns a table with a column for each prediction, and the largest shares first."""
    ids = ", ".join(f"{name} {_shown(value)}" for name, value in row["ids"].items())
    title = f"Row {row['row']:,}" + (f" ({ids})" if ids else "")
    if "error" in row:
        return f"{title} has no score: {row['error']}\n"
    names, own = list(row["features"]), list(row["predictions"].values())
    shares = np.array([[each["shares"][name] for each in own] for name in names])  # (m, T)
    totals, predictions = [each["total"] for each in own], [each["prediction"] for each in own]
    sizes = np.abs(shares).sum(0).clip(1e-30)
    decimals = np.where(np.maximum(sizes, np.abs(totals)) > 100, 1, 4)
    order = np.argsort(-(np.abs(shares) / sizes).sum(1), kind="stable")
    bars = np.rint(_BAR_WIDTH * shares[:, 0] / np.abs(shares[:, 0]).max().clip(1e-30)).astype(int)

    def figures(values: Iterable[float], sign: str = "") -> list[str]:
        return [f"{x:{sign}z,.{places}f}" for x, places in zip(values, decimals, strict=True)]

    # Each line has a name, a value, a bar and its figures.
    lines = [("feature", "read as", "", list(row["predictions"]))]
    lines.append(("(base)", "", "", figures(each["base"] for each in own)))
    for at in order[:top]:
        value = _read_as(row["features"][names[at]], names[at] in row["looked_up"])
        lines.append((names[at], value, "+" * bars[at] + "-" * -bars[at], figures(shares[at], "+")))
    if len(others := order[top:]):
        lines.append((f"({len(others):,} more)", "", "", figures(shares[others].sum(0), "+")))
    lines.append(("= total", "(a probability's logit)", "", figures(totals)))
    lines.append(
        ("prediction", "", "", [f"{x:,.1f}" if abs(x) > 100 else f"{x:#.4g}" for x in predictions])
    )
    cells = [[name, value, first, bar, *rest] for name, value, bar, (first, *rest) in lines]
    listed = {names[at] for at in order[:top]}
    unlisted = {name: value for name, value in row["looked_up"].items() if name not in listed}
    table = text_table(cells, "<<><>") + _also_looked_up(unlisted)
    return f"{title}\n{textwrap.indent(table, '  ')}\n"


def _read_as(reading: Reading, is_looked_up: bool) -> str:
    value, unknown = reading["value"], len(reading["unknown"])
    notes = ["looked up"] if is_looked_up else []
    if value is None:
        return f"({', '.join([*notes, 'missing'])})"
    if unknown:
        notes.append(f"{unknown} unknown" if isinstance(value, list) else "unknown")
    return _shown(value) + (f" ({', '.join(notes)})" if notes else "")


def _also_looked_up(values: Mapping[str, Any]) -> str:
    pairs = ", ".join(f"{name}={_shown(value)}" for name, value in values.items())
    return "\n" + textwrap.fill(f"Also looked up: {pairs}", _LINE_WIDTH) if values else ""


def _shown(value: Any) -> str:
    """Shortens a value, and escapes what could move the terminal's cursor."""
    if value is None:
        return "(missing)"
    if isinstance(value, list):
        text = f"[{', '.join(map(_shown, value[:_VALUE_WIDTH]))}]"
        end = f"... {len(value):,} in all]"
    else:
        text, end = f"{value:.7g}" if isinstance(value, float) else str(value), "..."
    text = text if text.isprintable() else repr(text)
    return text if len(text) <= _VALUE_WIDTH else text[: _VALUE_WIDTH - len(end)] + end
