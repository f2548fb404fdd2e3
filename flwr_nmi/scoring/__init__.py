"""From weights to scores: the steps of one round."""
