"""Running the system's compilers and linkers, and keeping what they make."""
