"""Runs `xdeepfm refresh` under spark-submit."""

import sys

from xdeepfm.jobs import cli

if __name__ == "__main__":
    sys.exit(cli.main(["refresh", *sys.argv[1:]]))
