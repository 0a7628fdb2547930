"""What a file says of a column beside its cells."""

from dataclasses import dataclass, field

from fedmerit.data.harmonising import category_key


@dataclass(frozen=True)
class Declared:
    """
    Attributes:
        label: What tables call the column.
        is_category: Whether its values are levels, even if they look like numbers.
        levels: Cells, in the file's order of levels. Some may be in no row.
        codes: For a cell that is a value label, the value that the file stores.
        problem: Why the column cannot be used, with the remedy. It follows "column 'x': " and quotes
            no cell. A study that does not use the column never sees it.
    """

    label: str = ""
    is_category: bool = False
    levels: tuple[str, ...] = ()
    codes: dict[str, str] = field(default_factory=dict)
    problem: str = ""

    def spelt(self, text: str) -> str:
        """An option may name a value by its code. Where 1 is labelled No, it then means no."""
        labels = (
            label for label, code in self.codes.items() if category_key(code) == category_key(text)
        )
        return text if text in self.codes else next(labels, text)


NOTHING = Declared()
