"""From positions to steps, ranks and micro-batches. numpy only."""
