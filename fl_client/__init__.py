"""The client daemon. It dials out, and its data never leaves it."""
