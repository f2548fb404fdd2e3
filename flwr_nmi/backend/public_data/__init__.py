"""The public samples: reading, batching, padding and labels."""
