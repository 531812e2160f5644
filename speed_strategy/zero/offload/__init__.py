"""Memory off the device: on the host, and in files."""
