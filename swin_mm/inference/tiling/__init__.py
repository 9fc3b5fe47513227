"""Predicting on a large image in overlapping tiles."""
