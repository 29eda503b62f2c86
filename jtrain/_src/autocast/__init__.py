"""Narrow products in any function."""
