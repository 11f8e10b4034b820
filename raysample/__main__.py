"""`python -m raysample` is the `raysample` command."""

from raysample.cli.main import main

if __name__ == "__main__":
    main(prog_name="raysample")
