"""Find the call, the layer and the predictions, once, at construction."""
