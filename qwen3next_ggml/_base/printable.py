"""Text from a file, made safe to show."""


def printable(text: str) -> str:
    """Escape whatever a terminal would obey or hide, and bytes that are not UTF-8."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1].replace(r"\udc", r"\x") for c in text)
