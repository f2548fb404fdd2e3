"""Which clients behave unusually, and whether they do harm."""
