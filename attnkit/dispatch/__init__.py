"""From a description of a call to the kernel that runs it."""
