"""Writes the best checkpoint as a bundle."""

from xdeepfm.jobs.arguments import Request
from xdeepfm.jobs.console import chatter_to
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.training.export import export


def run(request: Request) -> None:
    config = request.load()
    with chatter_to(storage.join(config.output, "logs", "export.log")):
        export(config)
