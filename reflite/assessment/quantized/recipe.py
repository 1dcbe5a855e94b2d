"""A choice of schemes as a recipe for ai-edge-quantizer. Of the rules that match a node, the last one counts."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from reflite.kernels.dtypes import INT16
from reflite.rewrites.dequantize import is_quantized
from reflite.rewrites.schemes import LAYERS, Scheme, scheme_for
from reflite.runtime.site import Site

Rule = dict[str, Any]
_WEIGHTED = (*LAYERS, "EMBEDDING_LOOKUP", "TRANSPOSE_CONV", "BATCH_MATMUL")


def recipe_for(sites: Sequence[Site], schemes: Mapping[int, Scheme]) -> list[Rule]:
    """`sites` are all the quantized nodes. Those without a scheme stay as they are."""
    computing = [site for site in sites if site.op not in ("QUANTIZE", "DEQUANTIZE")]
    groups: dict[str, list[Site]] = {}
    for site in computing:
        scheme = scheme_for(site, schemes[site.index]) if site.index in schemes else _present_scheme(site)
        # A node without weights is in float under either scheme.
        has_weights = site.op in _WEIGHTED and site.input(1).constant
        is_plain = scheme in ("dynamic", "float") and not has_weights
        groups.setdefault("plain" if is_plain else scheme, []).append(site)
    plain = groups.pop("plain", [])
    commonest, *others = sorted(groups, key=lambda each: (each not in ("int8", "int16"), -len(groups[each]))) or [
        "float"
    ]
    rules = [_rule(".*", commonest)]
    if plain and commonest in ("int8", "int16"):
        rules.append(_rule(_regex(plain), None))
    return [*rules, *(_rule(_regex(groups[other]), other) for other in others)]


def _present_scheme(site: Site) -> str:
    if not is_quantized(site.output):
        return "dynamic"
    return "int16" if site.output.dtype == INT16 else "int8"


def _regex(sites: Sequence[Site]) -> str:
    """The quantizer knows a node by the names of its outputs, with semicolons between."""
    scopes = (";".join(site.graph.tensors[tensor].name for tensor in site.node.outputs) for site in sites)
    return f"^({'|'.join(map(re.escape, scopes))});?$"


def _rule(regex: str, scheme: str | None) -> Rule:
    if scheme is None:
        return {"regex": regex, "operation": "*", "algorithm_key": "no_quantize"}
    config = {
        "weight_tensor_config": {"num_bits": 8, "symmetric": True, "granularity": "CHANNELWISE", "dtype": "INT"},
        "compute_precision": "FLOAT" if scheme == "float" else "INTEGER",
        "explicit_dequantize": scheme == "float",
        "skip_checks": False,
        "min_weight_elements": 0,
    }
    if bits := {"int8": 8, "int16": 16}.get(scheme):
        activations = {"num_bits": bits, "symmetric": bits == 16, "granularity": "TENSORWISE", "dtype": "INT"}
        config["activation_tensor_config"] = activations
    return {"regex": regex, "operation": "*", "algorithm_key": "min_max_uniform_quantize", "op_config": config}
