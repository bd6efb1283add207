"""The built-in back ends. Each module only fills op tables."""
