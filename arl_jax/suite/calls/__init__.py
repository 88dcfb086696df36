"""Function calling, on BFCL."""
