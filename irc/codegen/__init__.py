"""From a lowered graph to a program: lower, schedule, allocate, assemble."""
