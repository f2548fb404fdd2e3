"""Logistic regression on scikit-learn's digits."""
