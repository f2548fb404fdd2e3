"""Payloads in, a model's weights out. No model is run here."""
