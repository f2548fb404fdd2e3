"""Ways to look at records. Nothing here imports torch or Flower."""
