"""Payloads in, state dicts out. No model is run here."""
