"""Evaluates the best checkpoint. Run it with torchrun, or as `xdeepfm evaluate`."""

from xdeepfm.jobs.worker import main

if __name__ == "__main__":
    main("evaluate", __doc__)
