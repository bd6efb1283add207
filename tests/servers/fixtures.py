"""Storage servers on loopback."""
