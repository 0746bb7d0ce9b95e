"""How the readers refuse a file."""

CUT_OR_FOREIGN = "is cut short, or in another format"


class MalformedError(Exception):
    """Says what is wrong, in words that can follow a file's name."""

    def __init__(self, fault: str, cure: str = "give a whole pprof file, or folded stacks") -> None:
        super().__init__(fault)
        self.cure = cure
