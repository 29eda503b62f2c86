"""Passes over a dataset without gradients."""
