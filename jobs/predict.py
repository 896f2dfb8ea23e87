"""Runs `xdeepfm predict --spark` under spark-submit."""

import sys

from xdeepfm.jobs import cli

if __name__ == "__main__":
    sys.exit(cli.main(["predict", "--spark", *sys.argv[1:]]))
