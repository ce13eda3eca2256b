"""A result as a file, in each format that greenprof writes."""
