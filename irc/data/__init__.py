"""Reading and writing the files and arrays of users, and the limits on their sizes."""
