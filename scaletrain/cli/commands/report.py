"""Write one self-contained HTML page with the curves, speed, memory and samples of one run or several."""

import argparse
from pathlib import Path

from scaletrain.errors import UsageError, explained


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("-o", "--out", type=Path, metavar="FILE", help="default: report.html, in the run if it is one")


def run(arguments: argparse.Namespace) -> int:
    from scaletrain.reporting.report.comparison import as_text
    from scaletrain.reporting.report.page import page
    from scaletrain.reporting.report.runs import read_runs

    if arguments.out:
        out = arguments.out
    elif len(arguments.runs) == 1:
        out = arguments.runs[0] / "report.html"
    else:
        out = Path("report.html")
    if out.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out should name an .html file, not {str(out)!r}.")
    with explained("make the report", UsageError):
        runs = read_runs(arguments.runs)
        text = page(runs)
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(text, encoding="utf-8", errors="backslashreplace")
    if len(runs) > 1:
        print(as_text(runs))
    print(f"Wrote {out}")
    return 0
