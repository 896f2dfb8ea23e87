"""Two hosts in network namespaces train against an S3 server, through outages."""

import contextlib
import os
import sys
import time

import pytest
from rigs.s3 import KEYS, s3_server
from support import (
    BIN,
    assert_same_weights,
    command,
    environment,
    needs_root,
    program,
    running,
    torchrun,
    wait_until,
)

from xdeepfm.configs.loader import dump_config
from xdeepfm.pipelines.config import load_config


@pytest.fixture
def network():
    """Two hosts and a hub, each in a namespace. The hub has the bridge, and nothing leads out."""
    ip, names = program("ip"), [f"xdeepfm-{os.getpid()}-{name}" for name in ("hub", "a", "b")]
    hub = names[0]
    with contextlib.ExitStack() as stack:
        for name in names:
            command(ip, "netns", "add", name)
            stack.callback(command, ip, "netns", "delete", name)
            command(ip, "-n", name, "link", "set", "lo", "up")
        command(ip, "-n", hub, "link", "add", "eth0", "type", "bridge")
        for number, name in enumerate(names, 1):
            if name != hub:
                command(
                    ip,
                    "-n",
                    hub,
                    "link",
                    "add",
                    f"port{number}",
                    "type",
                    "veth",
                    "peer",
                    "name",
                    "eth0",
                    "netns",
                    name,
                )
                command(ip, "-n", hub, "link", "set", f"port{number}", "master", "eth0", "up")
            command(ip, "-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
            command(ip, "-n", name, "link", "set", "eth0", "up")
        yield [[ip, "netns", "exec", name] for name in names]


@needs_root
def test_two_hosts_survive_an_s3_outage_a_partition_and_losing_one(clicks, network, tmp_path):
    hub, *hosts = network
    env = environment(
        **KEYS,
        FSSPEC_S3_ENDPOINT_URL="http://10.77.0.1:9000",
        GLOO_SOCKET_IFNAME="eth0",
        XDEEPFM_LEASE_SECONDS="10",
    )
    settings = [
        "train.epochs=3",
        "train.batch_size=16",
        "train.patience=9",
        "train.checkpoint.steps=25",
        "train.sharding=row_wise",
        "train.dense.optimizer=sgd",
        "train.dense.lr=0.01",
    ]

    def copy(method, source, target):
        script = (
            f"import fsspec, sys; fsspec.filesystem('s3').{method}(*sys.argv[1:], recursive=True)"
        )
        command(*hub, sys.executable, "-c", script, source, target, env=env)

    def saved():
        return max(
            (
                int(path.parent.name[5:])
                for path in (tmp_path / "store/bucket/run").glob("checkpoints/*/manifest.json")
            ),
            default=0,
        )

    def partition(state):
        for port in ("port2", "port3"):
            command(*hub, program("bridge"), "link", "set", "dev", port, "isolated", state)

    def node(number, timeout):
        """A host has a /tmp of its own, so it cannot see the test's files or the other host's."""
        launcher = [
            BIN / "torchrun",
            "--nnodes=1:2",
            "--max-restarts=9",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=10.77.0.2:29400",
            f"--rdzv-conf=is_host={int(number == 0)},last_call_timeout=8",
            f"--local-addr=10.77.0.{number + 2}",
            "-m",
            "xdeepfm.jobs.train",
            "s3://bucket/config.yaml",
            "output=s3://bucket/run",
            "dataset.url=s3://bucket/dataset",
        ]
        private = ["sh", "-c", 'mount -t tmpfs tmpfs "$0" && cd "$0" && exec "$@"', tmp_path.parent]
        return running(
            [*hosts[number], *private, *launcher, *settings, f"train.timeout={timeout}"],
            tmp_path / f"{number}.log",
            env | {"TMPDIR": str(tmp_path.parent)},
        )

    (tmp_path / "config.yaml").write_text(dump_config(load_config(clicks.config)))
    with contextlib.ExitStack() as server, contextlib.ExitStack() as nodes:
        server.enter_context(s3_server(tmp_path, "10.77.0.1:9000", hub))
        copy("put", clicks.url, "bucket/dataset")
        copy("put", tmp_path / "config.yaml", "bucket/config.yaml")

        for number in range(2):
            nodes.enter_context(node(number, 300))
        wait_until(saved)
        server.close()
        before = saved()
        time.sleep(30)
        server.enter_context(s3_server(tmp_path, "10.77.0.1:9000", hub))
        wait_until(lambda: saved() > before + 25)
        log = (tmp_path / "0.log").read_text()
        assert "2 CPU ranks" in log and "will keep trying" in log and "Continuing" not in log
        nodes.close()

        first = nodes.enter_context(node(0, 10))
        with node(1, 10) as second:
            before = saved()
            wait_until(lambda: saved() > before)
            partition("on")
            wait_until(lambda: "Lost contact" in (tmp_path / "0.log").read_text(), 40)
            partition("off")
            before = saved()
            wait_until(lambda: saved() > before + 25)
            assert second.poll() is None
        assert first.wait(180) == 0
        copy("get", "bucket/run", tmp_path / "fetched")
    log = (tmp_path / "0.log").read_text()
    assert log.count("2 CPU ranks") >= 3 and "1 CPU rank:" in log
    command(
        *torchrun(
            1, "-m", "xdeepfm.jobs.train", clicks.config, f"output={tmp_path}/unbroken", *settings
        )
    )
    assert_same_weights(tmp_path / "fetched", tmp_path / "unbroken")
