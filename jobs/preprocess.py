"""Runs `xdeepfm preprocess` under spark-submit."""

import sys

from xdeepfm.jobs import cli

if __name__ == "__main__":
    sys.exit(cli.main(["preprocess", *sys.argv[1:]]))
