"""Time by Python function, from samples of the stack of the thread that began the profile."""
