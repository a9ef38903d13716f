"""Runs the command line as `python -m scaletrain`."""

from scaletrain.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
