"""Times queued GPU work with events."""
