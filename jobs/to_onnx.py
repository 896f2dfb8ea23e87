"""Writes a bundle's tables and towers as an ONNX graph."""

import argparse
import logging

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.scoring.onnx import write_onnx


def run(arguments: argparse.Namespace) -> None:
    if not arguments.file.lower().endswith(".onnx"):
        raise UserError(f"The graph's file, {arguments.file}, must end in .onnx.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    write_onnx(arguments.output, arguments.file, arguments.allow)
