"""The command `xdeepfm serve`, with its arguments."""

import os
from argparse import Namespace

from xdeepfm.configs.checks import require
from xdeepfm.jobs.console import RUN_FOLDER, Parser, add_allow

SAMPLED_SHARE, MAX_WORKERS = 0.1, 256
MAX_DEFAULT_THREADS = 4  # More do not help, because part of each request holds Python's GIL.


def add_serve_arguments(parser: Parser) -> None:
    parser.epilog = "If XDEEPFM_TOKEN is set, requests must send it as a bearer token."
    add = parser.add_argument
    add("output", metavar="OUTPUT_DIR", help=RUN_FOLDER)
    add("--host", default="127.0.0.1", help="Address to listen on (default: 127.0.0.1).")
    add(
        "--port",
        type=int,
        default=8080,
        help="Port to listen on, or 0 for any free port (default: 8080).",
    )
    add(
        "--workers",
        type=int,
        default=1,
        metavar="N",
        help="Number of processes that answer requests; give one for each core (default: 1).",
    )
    add(
        "--threads",
        type=int,
        metavar="N",
        help="Number of scoring threads in each worker (default: its share of the cores, up to 4).",
    )
    add(
        "--max-requests",
        type=int,
        default=32,
        metavar="N",
        help="Most requests in flight in each worker; more get status 503 (default: 32).",
    )
    add(
        "--max-body",
        type=float,
        default=8,
        metavar="MB",
        help="Maximum size of a request's body, in megabytes (default: 8).",
    )
    add(
        "--poll",
        type=float,
        metavar="SECONDS",
        help="Seconds between checks for a new model (default: 1, or 10 in an object store).",
    )
    add(
        "--wait",
        action="store_true",
        help="Start even if there is no model yet, and become ready once there is one.",
    )
    add("--log-requests", metavar="URL", help="Write a sample of the requests there, as Parquet.")
    add("--shadow", metavar="OUTPUT_DIR", help="Also score a sample with this model, for metrics.")
    for flag, use in (("--log-share", "is logged"), ("--shadow-share", "the shadow scores")):
        text = f"Share of the requests that {use} (default: {SAMPLED_SHARE})."
        add(flag, type=float, metavar="SHARE", help=text)
    add_allow(parser)


def serve(arguments: Namespace) -> None:
    from xdeepfm.pipelines.scoring.server import run
    from xdeepfm.pipelines.scoring.server.settings import Settings

    require(0 <= arguments.port < 2**16, f"--port cannot be {arguments.port}.")
    workers = arguments.workers
    require(
        0 < workers <= MAX_WORKERS, f"--workers must be from 1 to {MAX_WORKERS}, not {workers}."
    )
    for name in ("threads", "max_requests", "max_body", "poll"):
        value, flag = getattr(arguments, name), "--" + name.replace("_", "-")
        require(value is None or 0 < value < 10**6, f"{flag} cannot be {value}.")
    for flag, share, needed, url in (
        ("--log-share", arguments.log_share, "--log-requests", arguments.log_requests),
        ("--shadow-share", arguments.shadow_share, "--shadow", arguments.shadow),
    ):
        require(url != "", f"{needed} is empty.")
        require(share is None or url is not None, f"{flag} needs {needed}.")
        require(share is None or 0 < share <= 1, f"{flag} must be above 0 and at most 1.")
    token = os.environ.get("XDEEPFM_TOKEN")
    require(token is None or bool(token.strip()), "XDEEPFM_TOKEN is empty. Set it, or unset it.")

    cores = max(1, len(os.sched_getaffinity(0)) // workers)
    settings = Settings(
        url=arguments.output,
        allow=arguments.allow,
        wait=arguments.wait,
        poll_seconds=arguments.poll,
        token=token and token.strip(),
        workers=workers,
        threads=arguments.threads or min(MAX_DEFAULT_THREADS, cores),
        max_requests=arguments.max_requests,
        max_body_bytes=round(arguments.max_body * 1e6),
        log_url=arguments.log_requests,
        log_share=arguments.log_share or SAMPLED_SHARE,
        shadow_url=arguments.shadow,
        shadow_share=arguments.shadow_share or SAMPLED_SHARE,
    )
    run.serve(settings, arguments.host, arguments.port)
