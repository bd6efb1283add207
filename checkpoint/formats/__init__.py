"""The bytes of checkpoint files."""
