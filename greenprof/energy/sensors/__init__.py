"""One file per vendor's energy sensor. A sensor only reads, and the meter does the arithmetic."""
