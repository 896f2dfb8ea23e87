"""Evaluates the best checkpoint. Run it with torchrun, or as `xdeepfm evaluate`."""

from xdeepfm.jobs.arguments import parse_request
from xdeepfm.jobs.worker import main, work

if __name__ == "__main__":
    main(lambda: work("evaluate", parse_request(__doc__).load()))
