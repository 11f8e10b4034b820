"""From a position in a stream of draws to a source and a row. numpy only."""
