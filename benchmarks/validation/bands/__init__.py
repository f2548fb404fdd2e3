"""The study of the heterogeneity band, and of the label skew that it rests on."""
