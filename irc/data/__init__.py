"""Reads and writes users' files and arrays, and defines the limits on their sizes."""
