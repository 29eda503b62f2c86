"""Layer operations."""
