"""Thin translators between Flower and the monitor."""
