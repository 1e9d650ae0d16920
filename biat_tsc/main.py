"""The entry point of `biat-tsc`: runs a command, and converts errors to exit statuses."""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from biat_tsc import cli
from biat_tsc.utils.errors import RunInterrupted, TransientError, UserError, is_transient
from biat_tsc.utils.logs import configure_logging
from biat_tsc.utils.plugins import run_plugin

EXIT_USER_ERROR, EXIT_TRANSIENT_ERROR, EXIT_INTERRUPTED, EXIT_STOPPED = 2, 75, 130, 143
GC_THRESHOLD = 50_000  # At the default, imports and tracing trigger hundreds of collections.


def run(argv: Sequence[str]) -> int:
    """Executes a command line, given without the program's name, and returns its exit status."""
    try:
        args = cli.parse_arguments(argv)
        for file in args.plugin:
            run_plugin(file)
        args.handler(args)
    except BrokenPipeError:  # The reader, such as `head`, needs no more output.
        return 0
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        can_retry = isinstance(error, OSError) and is_transient(error)
        if can_retry or isinstance(error, TransientError):
            return EXIT_TRANSIENT_ERROR
        return EXIT_USER_ERROR
    except RunInterrupted as stop:
        print(stop, file=sys.stderr)
        return EXIT_STOPPED
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        return EXIT_INTERRUPTED
    return 0


def main() -> NoReturn:
    gc.set_threshold(GC_THRESHOLD)
    configure_logging(logging.INFO)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = run(sys.argv[1:])
    if status in (EXIT_USER_ERROR, EXIT_TRANSIENT_ERROR) and "jax" in sys.modules:
        os._exit(status)  # A normal exit would wait minutes for hosts that have not failed.
    gc.freeze()  # Otherwise the exit would scan all of JAX's objects for cycles several times.
    sys.exit(status)


if __name__ == "__main__":
    main()
