"""Tables for a terminal and for a notebook. Every cell is text, whatever a layer is called."""

import html
import io
import shutil
from collections.abc import Collection, Iterable, Sequence

Rows = Iterable[Sequence[str]]


def as_text(header: Sequence[str], rows: Rows, numeric: Collection[int] = (), lines: bool = False) -> str:
    """The `numeric` columns are set to the right. With `lines`, there is one between all rows."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(show_lines=lines)
    for index, column in enumerate(header):
        table.add_column(column, overflow="fold", justify="right" if index in numeric else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    out = io.StringIO()
    width = max(shutil.get_terminal_size((120, 24)).columns, 60)
    Console(file=out, width=width, force_terminal=False, force_jupyter=False).print(table)
    return out.getvalue().rstrip()


def as_html(header: Sequence[str], rows: Rows, numeric: Collection[int] = ()) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        sides = ["right" if index in numeric else "left" for index in range(len(cells))]
        pairs = zip(sides, map(html.escape, cells), strict=True)
        return "<tr>" + "".join(f'<{tag} style="text-align:{side}">{text}</{tag}>' for side, text in pairs) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"
