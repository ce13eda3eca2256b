"""An advice rule is one function in one of these files, marked with `@rule` or `@graph_rule`."""
