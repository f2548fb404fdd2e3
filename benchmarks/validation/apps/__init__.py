"""Whole Flower apps of a few unequal sites, each with one thing unusual or wrong."""
