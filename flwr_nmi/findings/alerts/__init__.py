"""Alerts: who changed, who stands apart, and when everyone moved."""
