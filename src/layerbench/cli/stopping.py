"""How every command ends when it cannot finish: on a signal, bad input, an unusable path or a closed pipe."""

import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from layerbench.harness.errors import UsageError
from layerbench.harness.signals import handling

INTERRUPTED, PIPE_CLOSED = 130, 141


class ShowTraceback(Exception):
    """Carries, as its cause, an OSError from a user's own code past the handler that would put it in one line."""


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """A batch system's SIGTERM and a closed terminal's SIGHUP are taken as Ctrl-C, so that the same clean-up runs."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            # Under nohup, SIGHUP is ignored and must stay so.
            stack.enter_context(handling(number, signal.default_int_handler, in_place_of=signal.SIG_DFL))
        yield


def drop_output() -> None:
    """After a reader such as `head` has gone, Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _flush() -> None:
    try:
        print(end="", flush=True)
    except OSError:
        drop_output()
        raise


def run_command(command: Callable[[], int]) -> int:
    """The command's exit code, or that of whatever stopped it. Control characters in its output are escaped."""
    # Only here, so that the top-level --help imports no library.
    from layerbench.cli.terminal import escaping_output

    with escaping_output(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)
        try:
            with _signals_interrupt():
                try:
                    return command()
                finally:
                    _flush()
        except UsageError as error:
            print(error, file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return INTERRUPTED
        except BrokenPipeError:
            drop_output()
            return PIPE_CLOSED
        except ShowTraceback as error:
            raise error.__cause__ or error from None
        except OSError as error:
            what = f"Cannot use {error.filename}" if error.filename else "The command stopped"
            advice = "Check the path, its permissions and the room on its disk."
            print(f"{what}: {error.strerror or error}. {advice}", file=sys.stderr)
            return 2
