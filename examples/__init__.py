"""A package, so that it comes before the `examples` that some libraries install."""
