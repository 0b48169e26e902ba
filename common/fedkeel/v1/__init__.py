"""Stubs generated from proto/fedkeel/v1 by `make proto`."""
