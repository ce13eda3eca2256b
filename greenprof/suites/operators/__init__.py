"""Every suite operator, written once for each backend."""
