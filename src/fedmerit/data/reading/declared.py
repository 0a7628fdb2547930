"""What a file says of a column beside its cells."""

from dataclasses import dataclass, field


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
