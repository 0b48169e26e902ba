"""The server daemon. It sees named arrays, and never imports torch."""
