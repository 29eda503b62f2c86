"""Following the examples of a batch through a traced function."""
