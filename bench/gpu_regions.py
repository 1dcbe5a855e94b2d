"""Regions of real networks, with the values that reach them in a run of the whole."""

import random
from collections.abc import Iterator
from pathlib import Path

from reflite.backends.local import Local
from reflite.inputs.feed import feed_for
from reflite.model.cut import cut
from reflite.model.format.read import load
from reflite.model.graph import Subgraph
from reflite.rewrites.stored import unpacking_nodes
from reflite.targets.defects.examples import Reproducer

_FEWEST, _MOST = 3, 12


def regions(path: Path, seed: str) -> Iterator[Reproducer]:
    """The inputs are those of the `.npz` file of the same name, or else generated."""
    model, given = load(path), path.with_suffix(".npz")
    feed = feed_for(model, given if given.exists() else None)
    values = Local().run(feed.model, next(feed.calls(0)).arrays, keep_all=True).tensors
    shapes = {tensor: value.shape for tensor, value in values.items()}
    choices = random.Random(f"{seed} {path.name}")
    while True:
        part = cut(feed.model, _connected(feed.model.main, choices), shapes=shapes)
        yield Reproducer(part.model, [values[tensor] for tensor in part.inputs])


def _connected(graph: Subgraph, choices: random.Random) -> set[int]:
    """It grows from one node to its neighbours. Packed weights come with the nodes that unpack them."""
    nodes, size = {choices.randrange(len(graph.nodes))}, choices.randint(_FEWEST, _MOST)
    while len(nodes) < size:
        before = {graph.producers[t] for index in nodes for t in graph.nodes[index].inputs if t in graph.producers}
        after = {reader for index in nodes for t in graph.nodes[index].outputs for reader in graph.consumers.get(t, ())}
        if not (neighbours := sorted((before | after) - nodes)):
            break
        nodes.add(choices.choice(neighbours))
    return nodes.union(*(unpacking_nodes(graph, t) for index in nodes for t in graph.nodes[index].inputs))
