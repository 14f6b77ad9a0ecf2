"""Running programs, on the simulator or on a board."""
