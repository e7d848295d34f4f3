"""Names that a file does not have yet."""


def new_name(name: str, taken: set[str]) -> str:
    """`name`, with as many underscores after it as make it new. It joins `taken`."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name
