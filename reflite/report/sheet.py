"""What a command found, node by node: the one form from which the text, the page and the overlays are made."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from reflite.model.graph import Model, Subgraph
from reflite.model.walk import downstream, path_between

Place = tuple[int, int]
"""A subgraph and a node in it."""
Tone = Literal["error", "warning", "note", "fine"]
RANDOM_INPUTS = "Inputs not given with --input were random. Real ones may have another range."


class PathNode(NamedTuple):
    """One node of a drawn path."""

    node: int
    op: str
    facts: Sequence[tuple[str, str]] = ()
    label: str = ""


@dataclass(frozen=True)
class Card:
    tone: Tone
    code: str
    title: str
    paragraphs: Sequence[str] = ()
    closing: Sequence[str] = ()
    """What follows the path."""
    log: str = ""
    command: str = ""
    remedy: str = ""
    path: Sequence[PathNode] = ()
    is_ranking: bool = False
    """The nodes of `path` are in order of importance, and do not feed each other."""
    subgraph: int = 0
    nodes: Sequence[int] = ()
    listing: Sequence[str] = ()
    """Lines of code, which are never wrapped."""


@dataclass(frozen=True)
class Measure:
    """A number for some nodes of the sheet's subgraph."""

    title: str
    values: Mapping[int, float]
    text: Callable[[float], str] = "{:.2g}".format
    bad: frozenset[int] = frozenset()
    lower_is_worse: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    bars: Measure
    dots: Measure | None = None
    limit: tuple[float, str] | None = None


class Table(NamedTuple):
    """A few rows for the terminal. The page has every node in a table of its own."""

    rows: Sequence[Sequence[object]]
    """The header first."""
    title: str = ""
    legend: str = ""
    elastic: int | None = None
    """The column that is shortened so that the rows fit."""
    tones: Sequence[Tone] = ()
    """One for each row. A table that has them is on the page too."""


@dataclass
class Sheet:
    command: str
    name: str
    model: Model | None
    headline: str
    tone: Tone
    cards: list[Card] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    """Lines under the headline."""
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    measures: list[Measure] = field(default_factory=list)
    """The first is the one that a viewer colours its nodes by."""
    marks: dict[Place, tuple[Tone, str]] = field(default_factory=dict)
    """What is said of single nodes."""
    sides: Sequence[str] = ()
    """For each node of its subgraph: GPU, CPU or refused."""
    notes: list[str] = field(default_factory=list)
    subgraph: int = 0
    """The one that the measures, charts and sides are of."""
    next_command: str = ""
    """What to run next, where that is one command for all the cards."""

    def add(self, card: Card) -> None:
        self.cards.append(card)
        for node in card.nodes:
            self.mark((card.subgraph, node), card.tone, card.code)

    def mark(self, place: Place, tone: Tone, text: str) -> None:
        """The first tone stays."""
        first, before = self.marks.get(place, (tone, ""))
        self.marks[place] = first, f"{before}; {text}" if before else text


def path_onwards(graph: Subgraph, start: int, facts: Callable[[int], Sequence[tuple[str, str]]]) -> list[PathNode]:
    """From a node to the first output that it reaches, which is where its fault shows."""
    reached = downstream(graph, start)
    end = next((graph.producers[t] for t in graph.outputs if graph.producers.get(t) in reached), start)
    labels = {end: "makes an output", start: "starts here"}
    return [PathNode(i, graph.nodes[i].op, facts(i), labels.get(i, "")) for i in path_between(graph, start, end)]
