"""From leases to batches on a device. torch, but no Ray."""
