"""The `ensembler` command. A user's error goes to standard error, with exit status 2."""

import json
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from ensembler.cli.parser import parse_arguments
from ensembler.cli.streams import wrap_standard_streams
from ensembler.errors import EnsemblerError, ResourceError

EXIT_CODE_INTERRUPTED = 130
_THREAD_START_FAILURE = re.compile(
    r"can't start new thread|(spawn|create)\w* .*thread|ThreadPoolBuildError", re.IGNORECASE
)
"""The messages of Python's `RuntimeError` and of Polars's `PanicException`. Neither has a specific type."""


def _report_error(error: EnsemblerError) -> tuple[dict[str, Any], int]:
    print(f"error: {error}", file=sys.stderr)
    return {"error": type(error).__name__, "message": str(error)}, 2


def _dispatch_command(argv: Sequence[str] | None) -> tuple[dict[str, Any], int]:
    try:
        arguments = parse_arguments(argv)
        if argv is None:
            from ensembler.cli.environment import configure_process

            configure_process(arguments.command)
        from ensembler.cli.commands import COMMAND_HANDLERS

        with redirect_stdout(StringIO() if arguments.json else sys.stdout):
            response = COMMAND_HANDLERS[arguments.command](arguments)
        return response, EXIT_CODE_INTERRUPTED if response.get("interrupted") else 0
    except EnsemblerError as error:
        return _report_error(error)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return {"error": "KeyboardInterrupt", "message": "Interrupted."}, EXIT_CODE_INTERRUPTED
    except BaseException as error:
        if not _THREAD_START_FAILURE.search(str(error)):
            raise
        return _report_error(
            ResourceError(
                "A thread cannot be started. Raise the limit on processes (`ulimit -u`, or the container's "
                "pids limit) or on virtual memory (`ulimit -v`)."
            )
        )


def main(argv: Sequence[str] | None = None) -> int:
    """Return the exit code. Without `argv` the command owns the process, and configures it for speed."""
    with wrap_standard_streams() as stdout:
        response, exit_code = _dispatch_command(argv)
        if "--json" in (sys.argv if argv is None else argv):
            print(json.dumps(response, indent=1, default=str))
        stdout.flush()
        # A broken pipe means that the reader, such as `head`, needs no more output.
        if stdout.error and not isinstance(stdout.error, BrokenPipeError) and exit_code == 0:
            cause = stdout.error.strerror
            print(f"error: The command finished, but standard output cannot be written: {cause}.", file=sys.stderr)
            return 2
    return exit_code
