"""What an operator costs. Every MAC and FLOP that greenprof reports comes from the table here."""
