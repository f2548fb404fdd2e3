"""`python -m flwr_nmi`."""

from flwr_nmi.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
