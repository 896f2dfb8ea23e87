"""Trains, or continues to. Run it with torchrun, or as `xdeepfm train`."""

from xdeepfm.jobs.arguments import parse_request
from xdeepfm.jobs.worker import main, work

if __name__ == "__main__":
    main(lambda: work("train", parse_request(__doc__).load()))
