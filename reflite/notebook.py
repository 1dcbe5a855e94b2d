"""Tables for Jupyter. Every cell is escaped, so a name from a model stays text."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice

_MOST_ROWS = 60


def html_table(caption: object, header: Sequence[str], rows: Iterable[Sequence[object]], count: int = 0) -> str:
    """`count` is the number of rows, where there may be too many to show."""

    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(str(c))}</{tag}>' for c in cells) + "</tr>"

    shown = [*islice(rows, _MOST_ROWS), *[(f"and {count - _MOST_ROWS:,} more",)] * (count > _MOST_ROWS)]
    body = "".join(line("td", row) for row in shown)
    head = f"<thead>{line('th', header)}</thead>" if header else ""
    return f"<table><caption>{escape(str(caption))}</caption>{head}<tbody>{body}</tbody></table>"
