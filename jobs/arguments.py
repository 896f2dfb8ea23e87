"""The arguments that every command with a config takes."""

import argparse

from xdeepfm.configs.loader import preset_names


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help=f"a YAML file, or a preset: {', '.join(preset_names())}"
    )
    parser.add_argument(
        "overrides",
        metavar="key=value",
        nargs="*",
        default=[],
        help="overrides, such as train.epochs=3",
    )
