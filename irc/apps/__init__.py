"""Ways to call irc from an application. Each is a thin layer over the compiler and a session."""
