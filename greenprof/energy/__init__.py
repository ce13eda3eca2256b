"""From sensor readings to joules, with the CPU estimate and the grid's carbon intensity."""
