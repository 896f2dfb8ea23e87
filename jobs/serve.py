"""Answers scoring and ranking requests over HTTP."""

import argparse
import os

from xdeepfm.configs.checks import require
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.scoring.server import server
from xdeepfm.pipelines.scoring.server.app import Limits
from xdeepfm.pipelines.scoring.server.current import CurrentModel

LOCAL_POLL_SECONDS, REMOTE_POLL_SECONDS = 1, 10
MOST_DEFAULT_THREADS = 4  # Python's own share of a request keeps more from helping


def run(arguments: argparse.Namespace) -> None:
    require(0 <= arguments.port < 2**16, f"--port cannot be {arguments.port}.")
    for name in ("threads", "max_requests", "max_body", "poll"):
        value, flag = getattr(arguments, name), "--" + name.replace("_", "-")
        require(value is None or 0 < value < 10**6, f"{flag} cannot be {value}.")
    token = os.environ.get("XDEEPFM_TOKEN")
    require(token is None or bool(token.strip()), "XDEEPFM_TOKEN is empty. Set it, or unset it.")

    current = CurrentModel(arguments.output, arguments.allow)
    if arguments.wait:
        current.look()
    else:
        current.load()
    is_local = storage.local_path(arguments.output)
    with server.listen(arguments.host, arguments.port) as listener:
        server.serve(
            current,
            listener,
            Limits(round(arguments.max_body * 1e6), arguments.max_requests),
            token and token.strip(),
            arguments.threads or min(MOST_DEFAULT_THREADS, len(os.sched_getaffinity(0))),
            arguments.poll or (LOCAL_POLL_SECONDS if is_local else REMOTE_POLL_SECONDS),
        )
