"""The JSON Lines log. Nothing here imports torch or Flower."""
