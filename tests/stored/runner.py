"""Runs many xdeepfm commands in one process, so that they share imports and a Spark session.

The code is whichever source tree's is on PYTHONPATH, so this file uses only entry points that
every release has. Started as `runner.py SOCKET`, it answers requests there. Started as
`runner.py SOCKET WORDS...`, it stands in for `xdeepfm WORDS...` and passes them on.
"""

import glob
import multiprocessing
import os
import runpy
import sys
import tempfile
import traceback
from multiprocessing.connection import Client, Listener

ONE_RANK = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "LOCAL_WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "TORCHELASTIC_RUN_ID": "tests",
}
SPARK = {
    "spark.master": "local[1]",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.sql.shuffle.partitions": "2",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}


def ask(address, words, as_rank=False, stop_at=None):
    """Returns a command's exit status, its stdout and its stderr."""
    with Client(address) as connection:
        connection.send((os.getcwd(), [str(word) for word in words], as_rank, stop_at))
        if not connection.poll(600):
            raise TimeoutError(f"xdeepfm {words} did not end")
        return connection.recv()


def serve(address):
    from pyspark.sql import SparkSession

    from xdeepfm.jobs.cli import main

    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torchrec", "torch.distributed.checkpoint", "pandas"])
    SparkSession.builder.config(map=SPARK).getOrCreate()
    with Listener(address) as listener:
        while True:
            with listener.accept() as connection, tempfile.TemporaryDirectory() as folder:
                cwd, words, as_rank, stop_at = connection.recv()
                paths = [os.path.join(folder, name) for name in ("stdout", "stderr")]
                os.chdir(cwd)
                _redirect(paths)
                try:
                    status = _run_rank(words, paths, stop_at) if as_rank else main(words)
                except (Exception, SystemExit):
                    traceback.print_exc()
                    status = 1
                sys.stdout.flush()
                sys.stderr.flush()
                connection.send((status, *map(_read, paths)))


def _run_rank(words, paths, stop_at):
    """Does what torchrun does for one rank. It gets SIGTERM once a file matches `stop_at`."""
    rank = multiprocessing.Process(target=_be_rank, args=(words, paths))
    rank.start()
    while stop_at and rank.is_alive() and not glob.glob(stop_at):
        rank.join(0.005)
    if stop_at:
        rank.terminate()
    rank.join()
    return rank.exitcode


def _be_rank(words, paths):
    _redirect(paths)
    os.environ.update(ONE_RANK)
    sys.argv = words
    runpy.run_module(f"xdeepfm.jobs.{words[0]}", run_name="__main__", alter_sys=True)


def _redirect(paths):
    for descriptor, path in enumerate(paths, start=1):
        with open(path, "a") as file:
            os.dup2(file.fileno(), descriptor)


def _read(path):
    with open(path, errors="replace") as file:
        return file.read()


if __name__ == "__main__":
    if len(sys.argv) == 2:
        serve(sys.argv[1])
    else:
        status, printed, warned = ask(sys.argv[1], sys.argv[2:])
        sys.stdout.write(printed)
        sys.stderr.write(warned)
        sys.exit(status)
