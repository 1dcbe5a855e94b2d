"""Rewrites for an old release: around each of its bugs, and down to the op versions that it knows."""

from reflite.backends.releases import Release
from reflite.backends.versions import accepted_versions
from reflite.repair import forms
from reflite.repair.floats import float_version, in_float
from reflite.repair.integers import in_a_wider_type, int32_indices
from reflite.repair.ranks import has_high_rank, with_axes_merged
from reflite.repair.rewrite import Change, Rewrite, first_of
from reflite.runtime.site import Site

AROUND_BUG: dict[str, Rewrite] = {
    "int64-paddings": int32_indices,
    "per-channel-dense": in_float,
    "plain-int16-add": in_a_wider_type,
    "rank-5-broadcast": with_axes_merged,
    "int8-div": in_float,
    "hybrid-transpose-conv": in_float,
}


def lowered_for(release: Release) -> Rewrite:
    """Take away whatever feature calls for the newer version. Lowering only the number would be silently wrong."""

    def lower(site: Site) -> Change | None:
        if not site.is_sound:
            return None
        if not accepted_versions(release, site.op):
            return first_of(in_float, forms.with_simpler_ops)(site)
        high_rank = with_axes_merged(site) if has_high_rank(site) else None
        rewrite = first_of(in_float, forms.activation_apart, forms.groups_apart, int32_indices, in_a_wider_type)
        return rewrite(site) or high_rank or _overstated(site, release)

    return lower


def _overstated(site: Site, release: Release) -> Change | None:
    """A node of plain float32 and int32, with no newer option, does not use the version that it declares."""
    specs = [*site.inputs, *site.plan.outputs_of(site.index)]
    if any(spec.dtype.name not in ("float32", "int32") or spec.quant or spec.sparse for spec in specs) or site.option(
        "offset"
    ):
        return None
    version = float_version(site.node, 0)
    if has_high_rank(site) or site.output.dtype.name != "float32" or version not in accepted_versions(release, site.op):
        return None
    return Change(f"declare the version that {site.op} really uses", {site.index: lambda b: b.keep(version=version)})
