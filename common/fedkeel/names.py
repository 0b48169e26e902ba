"""Names as people type them."""

import unicodedata


def name_key(name: str) -> str:
    """Classes or columns that differ only in case, Unicode form or outer spaces are the same."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())
