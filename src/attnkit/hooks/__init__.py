"""From a variant's Python functions to expressions that every back end can run."""
