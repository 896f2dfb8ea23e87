"""The console side of every entry point: shared arguments, messages, logs and exit status.

Progress goes to stdout, warnings and errors go to stderr, and everything else goes to a log file.
"""

import argparse
import contextlib
import io
import logging
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from xdeepfm.configs.checks import require_choice
from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.loader import preset_names
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.runtime.extras import naming_missing_extras
from xdeepfm.pipelines.runtime.logs import ConsoleHandler, log_file
from xdeepfm.pipelines.storage import naming_full_disks
from xdeepfm.pipelines.storage.ownership import MarkedFolder

Parser = argparse.ArgumentParser
MODEL_FOLDER = "The output folder of a run or of retraining, or a bundle."
RUN_FOLDER = "The output folder of a run or of retraining."


def add_config_arguments(parser: Parser) -> None:
    presets = ", ".join(preset_names())
    parser.add_argument(
        "config", metavar="CONFIG", help=f"A YAML file, or one of these presets: {presets}."
    )
    parser.add_argument(
        "overrides",
        metavar="key=value",
        nargs="*",
        default=[],
        help="Settings that override the config, such as train.epochs=3.",
    )


def add_format(parser: Parser) -> None:
    parser.add_argument(
        "--format", help="The input's format, as in data.format, if its name does not show it."
    )


def add_allow(parser: Parser) -> None:
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="MODULE:CLASS",
        help="Allow this class of your own model to be imported. The option can be repeated.",
    )


def format_option(arguments: argparse.Namespace) -> str | None:
    from xdeepfm.pipelines.readers import format_names

    if arguments.format:
        require_choice(arguments.format, "--format", format_names())
    return arguments.format


def show_progress(level: int = logging.INFO, warnings: TextIO | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # A copy of stderr, which `redirect_logs` does not touch.
    warnings = warnings or open(os.dup(2), "w", errors="backslashreplace")  # noqa: SIM115
    logger = logging.getLogger("xdeepfm")
    logger.handlers, logger.propagate = [ConsoleHandler(warnings)], False
    logger.setLevel(level)


@contextlib.contextmanager
def progress_on_stderr() -> Iterator[None]:
    """Sends progress to stderr, including the ranks', for a command whose stdout is its result."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


def show_error(error: UserError) -> None:
    with contextlib.suppress(OSError):  # stderr may be a file on a full disk
        print(f"Error: {redact(str(error))}", file=sys.stderr)


def exit_status(job: Callable[[], object]) -> int:
    """Runs a job and returns its exit status. A failure with a known cause becomes one message."""
    try:
        stdout = _NamedStdout(sys.stdout)
        with contextlib.redirect_stdout(stdout), naming_missing_extras(), naming_full_disks():
            job()
            stdout.flush()
    except UserError as error:
        show_error(error)
        return error.status
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted. Run the same command to continue.", file=sys.stderr)
        return 1
    return 0


class _NamedStdout:
    """Wraps stdout so that a full disk is reported with the stream's name, which the OS omits."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._writing():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._writing():
            self._stream.flush()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with storage.writing("the standard output"):
                yield
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            _discard_buffer(self._stream, 1)
            raise SystemExit(1) from None
        except UserError:
            _discard_buffer(self._stream, 1)
            raise


def _discard_buffer(stream: TextIO, descriptor: int) -> None:
    """Drops unwritten output, which Python would try to write again at the next message or exit."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
    stream.flush()


@contextlib.contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Makes a scheduler's SIGTERM act like Ctrl-C, so that ranks save and locks are released."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


@contextlib.contextmanager
def log_to_output(output: str, claim: MarkedFolder, name: str) -> Iterator[str]:
    """Redirects logs to a file in the output folder, unless the folder is someone else's."""
    claim.refuse_foreign_files(output)
    with redirect_logs(RunFolder(output).log_url(name)) as path:
        yield path


@contextlib.contextmanager
def temporary_log(name: str) -> Iterator[None]:
    """Redirects logs to a temporary file, for a command that has no output folder.

    The file is kept only if an error message points to it.
    """
    handle, path = tempfile.mkstemp(prefix=f"xdeepfm-{name}-", suffix=".log")
    os.close(handle)
    try:
        with redirect_logs(path):
            yield
    except UserError as error:
        if path not in str(error):
            os.remove(path)
        raise
    os.remove(path)


@contextlib.contextmanager
def redirect_logs(url: str) -> Iterator[str]:
    """Sends tracebacks and stderr, including that of C++ and the JVM, to a log file.

    Yields the file's local path.
    """
    with log_file(url) as file:
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            with naming_missing_extras(), naming_full_disks():
                yield file.name
        except UserError as error:
            if error.__cause__:
                _log_traceback()
            raise
        except Exception as error:
            _log_traceback()
            first = next((line.strip() for line in str(error).splitlines() if line.strip()), "")
            raise JobError(
                f"{type(error).__name__}: {first[:300]} The details are in {url}"
            ) from None
        finally:
            try:
                sys.stderr.flush()
            except OSError:
                _discard_buffer(sys.stderr, 2)
            os.dup2(original, 2)
            os.close(original)


def _log_traceback() -> None:
    with contextlib.suppress(OSError):  # the disk may be full
        os.write(2, redact(traceback.format_exc()).encode())
