"""The grounds of a verdict: what was run, and what was not."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from reflite.kernels.dtypes import Array
from reflite.model.entries import Entry
from reflite.model.graph import Model
from reflite.model.layers import node_text
from reflite.runtime.steps import Step

_BRANCHES = {"then": "the then branch", "else": "the else branch", "body": "the body"}


@dataclass(frozen=True)
class Coverage:
    """What "no fault", "agrees" or "verified" rests on."""

    signatures: tuple[str, ...] = ()
    nodes_run: int = 0
    nodes: int = 0
    inputs: int = 0
    """Distinct ones."""
    targets: tuple[str, ...] = ()
    not_examined: tuple[str, ...] = ()
    """Each is a phrase, such as "the else branch of node 3"."""
    quality: tuple[str, ...] = ()
    """For each signature of a quantized model, the figures of the quality gate."""


@dataclass
class Tally:
    """Collects a `Coverage` while a tool runs."""

    signatures: list[str] = field(default_factory=list)
    places: set[tuple[int, int]] = field(default_factory=set)
    """The (subgraph, node) of each node that ran."""
    targets: list[str] = field(default_factory=list)
    not_examined: list[str] = field(default_factory=list)
    quality: list[str] = field(default_factory=list)
    _digests: set[bytes] = field(default_factory=set)

    def add(self, other: "Tally") -> None:
        self.places |= other.places
        self.targets += other.targets
        self.not_examined += other.not_examined
        self.quality += other.quality
        self._digests |= other._digests

    def fed(self, inputs: Sequence[Array]) -> bool:
        """Count the inputs of one call. False if the very same ones were counted before."""
        digest, before = hashlib.blake2b(), len(self._digests)
        for value in inputs:
            digest.update(repr(value.shape).encode())
            digest.update(repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes())
        self._digests.add(digest.digest())
        return len(self._digests) > before

    def ran(self, step: Step, entry: Entry | None = None) -> None:
        """Count a step. `entry` is the signature whose view it ran in."""
        self.places.add((entry.number(step.subgraph) if entry else step.subgraph, step.number))

    def coverage(self, model: Model) -> Coverage:
        """Of the whole file, not of a view. It adds the signatures and branches that were never entered."""
        keys = set(self.signatures)
        covered = {each.subgraph for each in model.signatures if each.key in keys}
        covered |= {subgraph for subgraph, _ in self.places}
        skipped = [f"signature {each.key}" for each in model.signatures if each.subgraph not in covered]
        gaps = [*self.not_examined, *skipped, *self.untaken(model).values()]
        named = filter(None, self.signatures)
        signatures, targets, phrases = (tuple(dict.fromkeys(x)) for x in (named, self.targets, gaps))
        nodes = sum(len(graph.nodes) for graph in model.subgraphs)
        return Coverage(signatures, len(self.places), nodes, len(self._digests), targets, phrases, tuple(self.quality))

    def untaken(self, model: Model) -> dict[int, str]:
        """A phrase for each subgraph that never ran, though a node that may call it did."""
        entered, found = {subgraph for subgraph, _ in self.places}, {}
        for subgraph, index in sorted(self.places):
            node = model.subgraphs[subgraph].nodes[index]
            roles = {node.options.get(f"{role}_subgraph_index"): words for role, words in _BRANCHES.items()}
            roles |= {
                callee: f"branch {n}" for n, callee in enumerate(node.options.get("branch_subgraph_indices") or ())
            }
            for callee in node.called_subgraphs:
                if callee in roles and callee not in entered and model.subgraphs[callee].nodes:
                    found[callee] = f"{roles[callee]} of {node_text(model, subgraph, index)}, which was never taken"
        return found
