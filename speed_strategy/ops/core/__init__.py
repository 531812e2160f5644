"""What all ops are built on."""
