"""Nodes that the current official kernels are known to get wrong."""

from collections.abc import Iterator

from reflite.backends.releases import CURRENT
from reflite.diagnose.case import Case, check
from reflite.diagnose.divergences import DIVERGENCES, divergences_at
from reflite.diagnose.finding import Finding, also, listed, located
from reflite.runtime.site import Site

_VERBS = {"wrong": "gives wrong values", "crash": "can crash, or give wrong values", "error": "fails"}


@check(official_bug="The node is valid, and an official kernel of the current release gets it wrong.")
def official_bug(case: Case) -> Iterator[Finding]:
    if case.target.micro:
        return
    struck: dict[str, list[Site]] = {}
    for site in case.sound_sites(*{op for known in DIVERGENCES.values() for op in known.ops}):
        for known in divergences_at(site):
            struck.setdefault(known.code, []).append(site)
    for code, sites in struck.items():
        known = DIVERGENCES[code]
        by_default = "xnnpack" in known.kernels and case.target.release in (None, CURRENT)
        claims = case.claims_at(sites) if known.effect == "error" else ()
        yield Finding(
            "official-bug",
            "warning" if by_default or claims else "note",
            f"{sites[0]} {_VERBS[known.effect]} on the official runtime",
            f"{known.says} This is the known divergence {code}, reproduced on the {listed(known.kernels)} kernels of "
            f"{CURRENT}.{also(sites)}",
            "Avoid this form in the source model. `reflite diff` shows what it does to your inputs.",
            claims=claims,
            **located(sites),
        )
