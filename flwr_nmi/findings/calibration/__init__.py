"""Calibrated bands: which known skew does the federation resemble?"""
