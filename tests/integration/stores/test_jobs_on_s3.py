"""Whole jobs whose files are on a real S3 server."""

import json
import os
import signal

import numpy as np
import pyarrow.parquet as pq
from rigs import shop
from rigs.days import DATES, GENERATED, UNGATED, write_day
from rigs.processes import descendants
from rigs.s3 import KEYS, s3_client, s3_server
from rigs.server import Client, server
from support import (
    BIN,
    command,
    environment,
    free_port,
    job_warnings,
    probabilities,
    running,
    wait_until,
    write_csv,
)

from xdeepfm.configs.loader import dump_config


def test_a_whole_run_on_s3(clicks, trained, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    with s3_server(tmp_path, address):
        s3 = s3_client(address)
        s3.put_file(clicks.train, "bucket/raw/train.csv")
        places = [
            "output=s3://bucket/run",
            "dataset.url=s3a://bucket/dataset",
            "data.train=s3://bucket/raw/*.csv",
        ]
        options = [
            f"storage.s3.endpoint_url=http://{address}",
            f"storage.s3.secret={KEYS['AWS_SECRET_ACCESS_KEY']}",
            "storage.s3.key=tester",
        ]
        done = command(
            "xdeepfm",
            "run",
            clicks.config,
            *places,
            *options,
            "train.nproc=2",
            env=environment(**KEYS),
            cwd=tmp_path,
        )
        assert job_warnings(done) == [] and s3.exists("bucket/run/logs/train-rank1.log")
        assert b"not-a-real-secret" not in b"".join(s3.cat(s3.find("bucket/run")).values())
        env = environment(**KEYS, FSSPEC_S3_ENDPOINT_URL=f"http://{address}")
        command("xdeepfm", "predict", "s3://bucket/run", clicks.test, "s3://bucket/p.csv", env=env)
        s3.get_file("bucket/p.csv", tmp_path / "remote.csv")
        refused = command(
            "xdeepfm",
            "export",
            clicks.config,
            *places,
            status=2,
            env=env | {"AWS_SECRET_ACCESS_KEY": "wrong"},
        )
        assert "No access to" in refused.stderr
    command("xdeepfm", "predict", trained, clicks.test, tmp_path / "local.csv")
    np.testing.assert_allclose(
        probabilities(tmp_path / "remote.csv"), probabilities(tmp_path / "local.csv"), atol=1e-4
    )


def test_a_rank_that_aborts_leaves_its_cause_and_its_log(clicks, tmp_path):
    address, log = f"127.0.0.1:{free_port()}", tmp_path / "log"
    words = [BIN / "xdeepfm", "train", clicks.config, "output=s3://bucket/run"]
    words += [f"storage.s3.endpoint_url=http://{address}", "train.batch_size=2"]
    with s3_server(tmp_path, address), running(words, log, environment(**KEYS), tmp_path) as job:
        wait_until(lambda: "Training xdeepfm" in log.read_text())
        _, _, rank, *_ = descendants(job.pid)  # after torchrun and the rank's supervisor
        os.kill(rank, signal.SIGABRT)
        assert job.wait(60) == 1
        stored = s3_client(address).cat("bucket/run/logs/train-rank0.log").decode()
    message = log.read_text().splitlines()[-1]
    assert "Rank 0 died of signal 6 (Aborted)" in message and "memory" not in message
    assert "last output" not in message  # which is only a warning of torch's
    assert message.endswith("s3://bucket/run/logs/train-rank0.log") and "stages.py" in stored


def test_lookups_on_s3_are_refreshed_and_served(tmp_path):
    address, day = f"127.0.0.1:{free_port()}", tmp_path / f"{shop.DATES[2]}.csv"
    env = environment(**KEYS, FSSPEC_S3_ENDPOINT_URL=f"http://{address}")
    shop.write_files(tmp_path)
    two_days = ["data.test=null", "data.split.test=0", "train.nproc=1"]
    config = tmp_path / "shop.yaml"
    words = [*two_days, "spark.master=local[2]"]  # so that Spark's executors reach the store too
    config.write_text(dump_config(shop.config(tmp_path, "s3://bucket/run", *words)))
    with s3_server(tmp_path, address):
        command("xdeepfm", "run", config, env=env, cwd=tmp_path)
        command("xdeepfm", "refresh", config, f"data.train={day}", "data.backfill=2d", env=env)
        s3 = s3_client(address)
        manifest = json.loads(s3.cat("bucket/run/dataset/manifest.json"))
        by_hand = shop.by_hand(manifest["lookups"]["priors"]["ctr"])[2]
        given = write_csv(tmp_path / "given.csv", by_hand)
        for source, result in ((day, "ours.csv"), (given, "theirs.csv")):
            command("xdeepfm", "predict", "s3://bucket/run", source, tmp_path / result, env=env)
    np.testing.assert_allclose(
        probabilities(tmp_path / "ours.csv"), probabilities(tmp_path / "theirs.csv"), atol=1e-6
    )


def test_retraining_on_s3(tmp_path):
    """The second good day starts warm on two ranks, with its growing tables cut by row."""
    address = f"127.0.0.1:{free_port()}"
    env = environment(**KEYS, FSSPEC_S3_ENDPOINT_URL=f"http://{address}")
    for day in range(3):
        write_day(tmp_path, day, 20_000, shuffled=day == 1)
    words = [
        "xdeepfm",
        "retrain",
        "demo",
        *GENERATED,
        f"data.train={tmp_path}/{{date}}.csv",
        "output=s3://bucket/ads",
        "train.epochs=2",
        "train.batch_size=200",
        *UNGATED,
    ]
    with s3_server(tmp_path, address):
        command(*words, "train.nproc=1", "--date", DATES[0], env=env)
        done = command(*words, "train.sharding=row_wise", "--date", DATES[2], "--catch-up", env=env)
        assert "labels may be broken" in done.stderr and f"Promoted {DATES[2]}" in done.stdout
        command(*words, "--date", DATES[1], status=3, env=env)
        listed = command("xdeepfm", "versions", "s3://bucket/ads", env=env).stdout.splitlines()
        assert listed[2].startswith(f"* {DATES[2]}") and "warm" in listed[2]
        assert DATES[0] in command("xdeepfm", "rollback", "s3://bucket/ads", env=env).stdout
        command(
            "xdeepfm",
            "predict",
            "s3://bucket/ads",
            tmp_path / f"{DATES[2]}.csv",
            tmp_path / "p.csv",
            env=env,
        )
    assert len(probabilities(tmp_path / "p.csv")) == 20_000


def test_a_server_logs_requests_to_s3(trained, rows, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    (output := tmp_path / "run").symlink_to(trained)
    variables = KEYS | {
        "FSSPEC_S3_ENDPOINT_URL": f"http://{address}",
        "AWS_ENDPOINT_URL": f"http://{address}",
    }
    with s3_server(tmp_path, address):
        words = "--log-requests=s3://bucket/requests", "--log-share=1"
        with server(output, *words, **variables) as (child, port):
            scores = Client(port).ask("/score", {"rows": rows})[1]["probability"]
            child.terminate()
            assert child.wait(60) == 0
        s3 = s3_client(address)
        (path,) = s3.find("bucket/requests")
        assert pq.read_table(path, filesystem=s3)["served_probability"].to_pylist() == scores
