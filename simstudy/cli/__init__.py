"""The command line: parse, call the public function, print."""

import atexit
import gc
import io
import sys
import warnings

import typer

import simstudy
from simstudy.cli.analysis import export, power, report, summary
from simstudy.cli.fitting import fit
from simstudy.cli.running import check, example, merge, run, status, submit

app = typer.Typer(
    help="Monte Carlo studies of multilevel models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (example, check, run, status, summary, report, power, submit, merge, export, fit):
    app.command()(command)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
    # Searching the imported modules for garbage would take a third of a short command.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    try:
        app()
    except ValueError as error:
        if not isinstance(error, simstudy.InputError):
            raise
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
