"""The `raysample` command."""
