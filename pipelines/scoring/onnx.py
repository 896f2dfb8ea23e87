"""Exports a bundle's tables and network as one ONNX graph, and scores encoded rows with it."""

import dataclasses
import json
import logging
import os
import tempfile
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.tasks import PROBABILITY, output_names, with_score
from xdeepfm.model.cin.kernels import TRACEABLE
from xdeepfm.model.fields import DENSE, Field, InputLayout
from xdeepfm.model.tasks import scores
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.arrays import StoredTable
from xdeepfm.pipelines.features.bags import IDS, WEIGHTS, Encoded, as_arrow, bags_of, dense_values
from xdeepfm.pipelines.networks.pooling import BATCH_ROWS, first_rows
from xdeepfm.pipelines.scoring.predictor import (
    AllowedClasses,
    BasePredictor,
    Predictions,
    Predictor,
)

log = logging.getLogger(__name__)
INLINE_BYTES = 2**30  # protobuf cannot hold 2 GB, so larger weights get a file of their own
SEQUENCE = "sequence"
METADATA_KEY = "xdeepfm"


def graph_inputs(model: BasePredictor, rows: Encoded) -> dict[str, np.ndarray]:
    """Returns the graph's inputs for encoded rows.

    `ids:NAME` and `weights:NAME` are (rows, longest bag), padded with weights of 0. `sequence:NAME`
    is (rows, max_length), and is padded at the start.
    """
    if model.forest:
        rows = model.forest.leaves(as_arrow(rows))
    feed, layout = {}, model.layout
    for name in layout.bags:
        bags = bags_of(rows, [name])
        filled = np.arange(bags.lengths.max(initial=1)) < bags.lengths.T
        feed[f"{IDS}:{name}"] = _pad(bags.ids, filled)
        feed[f"{WEIGHTS}:{name}"] = _pad(bags.weights, filled)
    for name, length in layout.sequences.items():
        bags = bags_of(rows, [name])
        feed[f"{SEQUENCE}:{name}"] = _pad(bags.ids, np.arange(length, 0, -1) <= bags.lengths.T)
    if layout.dense_widths:
        feed[DENSE] = dense_values(rows, layout.dense_widths)
    return feed


def _pad(values: np.ndarray, filled: np.ndarray) -> np.ndarray:
    padded = np.zeros(filled.shape, values.dtype)
    padded[filled] = values
    return padded


class OnnxPredictor(BasePredictor):
    """Scores encoded rows with onnxruntime, so the network's Python class is not needed."""

    def __init__(self, url: str, graph: str) -> None:
        import onnxruntime

        super().__init__(url)
        try:
            self._session = onnxruntime.InferenceSession(graph)
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise UserError(f"Cannot open the ONNX file {graph}: {error}") from None
        metadata = json.loads(
            self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "{}")
        )
        if metadata.get("source") != self.bundle.source:
            raise UserError(
                f"{graph} was not written from the model at {self.bundle.url}. Run `xdeepfm onnx` "
                "again."
            )
        self.layout = InputLayout(**metadata["layout"])

    def predictions(self, rows: Encoded) -> Predictions:
        table, starts = as_arrow(rows), range(0, len(rows), BATCH_ROWS)
        feeds = (graph_inputs(self, table.slice(start, BATCH_ROWS)) for start in starts)
        names = [PROBABILITY, *self.tasks]
        values = np.concatenate([self._session.run(names, feed) for feed in feeds], 1, dtype=float)
        return dict(zip(names, values, strict=True))


class _Graph(nn.Module):
    """The embedding tables and the network as one module, which torch can export."""

    def __init__(self, model: Predictor, names: list[str]) -> None:
        super().__init__()
        self.network, self.names, self.shift = model.network, names, model.shift
        self.config = model.config
        self.first_rows = {name: first_rows(group) for name, group in self.network.groups.items()}
        tables = model.tables
        for group in self.network.groups:
            table = StoredTable.among(tables, group)
            scales = None if table.scales is None else torch.from_numpy(table.scales[:, None])
            self.register_buffer(group, torch.from_numpy(table.values))
            self.register_buffer(f"{group}_scales", scales)

    def _embed(self, group: str, field: Field, feed: dict[str, Tensor]) -> Tensor:
        """Returns a field's embeddings: (B, 1, D) for a bag, and (B, length, D) for a sequence."""
        is_attended = self.network.groups[group].attends(field)
        ids = feed[f"{SEQUENCE if is_attended else IDS}:{field.name}"]
        first_row = int(self.first_rows[group][field.name])
        vectors = nn.functional.embedding(ids + first_row, self.get_buffer(group)).float()
        if (scales := getattr(self, f"{group}_scales")) is not None:
            vectors = vectors * nn.functional.embedding(ids + first_row, scales)
        if is_attended:
            return vectors
        return (vectors * feed[f"{WEIGHTS}:{field.name}"].unsqueeze(2)).sum(1, keepdim=True)

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        feed, tasks = dict(zip(self.names, tensors, strict=True)), self.network.tasks
        pooled = {
            name: torch.cat([self._embed(name, member, feed) for member in group.fields], 1)
            for name, group in self.network.groups.items()
        }
        task_scores = scores(self.network.outputs(feed | pooled), tasks, self.shift)
        binary = [True, *(task.is_binary for task in tasks)]
        values = (
            task_scores[:, index].sigmoid() if is_binary else task_scores[:, index]
            for index, is_binary in enumerate(binary)
        )
        predictions = dict(zip([PROBABILITY, *self.config.tasks], values, strict=True))
        return tuple(with_score(predictions, self.config).values())


def _example_inputs(layout: InputLayout) -> dict[str, tuple[Tensor, dict[int, str]]]:
    """Returns an example of each of the graph's inputs, with the names of its dynamic axes."""
    examples = {}
    for index, name in enumerate(layout.bags):
        dynamic_axes = {0: "rows", 1: f"length_{index}"}
        examples[f"{IDS}:{name}"] = torch.arange(6).view(3, 2) % 2, dynamic_axes
        examples[f"{WEIGHTS}:{name}"] = torch.ones(3, 2), dynamic_axes
    for name, length in layout.sequences.items():
        examples[f"{SEQUENCE}:{name}"] = torch.arange(3 * length).view(3, length) % 2, {0: "rows"}
    if layout.dense_widths:
        examples[DENSE] = torch.ones(3, sum(layout.dense_widths.values())), {0: "rows"}
    return examples


def write_onnx(model_url: str, url: str, allow: AllowedClasses = ()) -> None:
    """Exports the model. Writes the file only if onnxruntime agrees with PyTorch on a few rows."""
    import onnxruntime

    model = Predictor(model_url, TRACEABLE, allow=allow)
    examples = _example_inputs(model.layout)
    names, outputs = list(examples), output_names(model.config)
    for name in set(names) & set(outputs):
        raise UserError(f"tasks.{name} has the name of an input of the graph. Rename the task.")
    tensors, dynamic_axes = zip(*examples.values(), strict=True)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        graph = _Graph(model, names).eval()
        expected = torch.stack(graph(list(tensors))).numpy()
        program = torch.onnx.export(
            graph, (list(tensors),), input_names=names, output_names=outputs,
            dynamic_shapes=(list(dynamic_axes),), verbose=False,
        )  # fmt: skip
    assert program is not None
    metadata = {"source": model.bundle.source, "layout": dataclasses.asdict(model.layout)}
    program.model.metadata_props[METADATA_KEY] = json.dumps(metadata)
    folder, name = url.rsplit("/", 1) if "/" in url else (".", url)
    with tempfile.TemporaryDirectory() as scratch:
        is_large = sum(each.nbytes for each in graph.state_dict().values()) > INLINE_BYTES
        program.save(os.path.join(scratch, name), external_data=is_large)
        session = onnxruntime.InferenceSession(os.path.join(scratch, name))
        scored = session.run(None, {key: tensor.numpy() for key, (tensor, _) in examples.items()})
        tasks = model.network.tasks
        scales = [1, *(1 if task.is_binary else abs(task.mean) + task.deviation for task in tasks)]
        if blend := model.config.blend:
            scales.append(max(scales) * sum(map(abs, blend.values())))
        if not (np.abs(scored - expected) <= 1e-5 * np.array(scales)[:, None]).all():
            raise JobError(f"onnxruntime gives {scored} where PyTorch gives {expected}.")
        for file in sorted(os.listdir(scratch), reverse=True):  # the graph follows its weights
            storage.upload(os.path.join(scratch, file), storage.join(folder, file))
    log.info("Wrote %s%s", url, f", and its weights to {url}.data" if is_large else "")
