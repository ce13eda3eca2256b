"""All that greenprof assumes about other libraries, in a file for each."""
