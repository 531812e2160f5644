"""Matrix products in fp8."""
