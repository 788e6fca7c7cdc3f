"""The device side: compiled programs, their inputs, and the memory plan."""
