"""Shows results. A result becomes a `Page`, and each renderer draws any page."""
