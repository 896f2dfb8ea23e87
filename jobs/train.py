"""Trains, or continues to. Run it with torchrun, or as `xdeepfm train`."""

from xdeepfm.jobs.worker import main

if __name__ == "__main__":
    main("train", __doc__)
