"""Small, real federations that run in this process."""
