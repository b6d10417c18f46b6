"""npufuse."""
