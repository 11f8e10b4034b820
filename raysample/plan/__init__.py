"""The plan, its changes and its saved state. numpy only."""
