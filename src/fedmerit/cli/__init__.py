"""The `fedmerit` command."""

import io
import sys


def main() -> None:
    try:
        _run()
    except KeyboardInterrupt:
        sys.exit(130)
    except ImportError as error:
        # An interrupt while compiled code loads arrives as the cause of a failed import.
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        sys.exit(130)


def _run() -> None:
    from fedmerit.core.errors import FedmeritError
    from fedmerit.core.runtime import collect_rarely

    collect_rarely()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    from fedmerit.cli.commands import app
    from fedmerit.cli.deferred import complete
    from fedmerit.core.progress import to_stderr, watching
    from fedmerit.core.text import say

    if sys.argv[2:] != ["--help"]:
        complete(app, sys.argv[1:2])
    try:
        with watching(to_stderr()):
            app(prog_name="fedmerit")
    except FedmeritError as error:
        say(f"Error: {error}", "red", stderr=True)
        sys.exit(error.exit_code)
    except MemoryError:
        say("Error: out of memory. Lower --evaluations or use a smaller model.", "red", stderr=True)
        sys.exit(1)
