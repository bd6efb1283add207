"""Benchmarks of tffs beside its peers. Run them with `make bench`."""
