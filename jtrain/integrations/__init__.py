"""Models from flax and equinox. Import `nnx`, `linen` or `equinox` from here."""
