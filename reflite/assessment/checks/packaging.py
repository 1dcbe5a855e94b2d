"""Faults in what was shipped with a model: the file, the op libraries, the metadata, and Micro's resolver."""

from collections.abc import Iterator

from reflite.assessment.case import Case, check
from reflite.assessment.log.contradictions import contradiction
from reflite.issues import rules
from reflite.issues.finding import Finding, located, other_nodes_text
from reflite.issues.rules import Rule
from reflite.logs.buffers import file_loaded
from reflite.rewrites.foreign import equivalent_of, foreign_repair
from reflite.runtime.site import Site

_CUSTOM_OPS_IN_EVERY_RUNTIME = ("TFLite_Detection_PostProcess", "Mfcc", "AudioSpectrogram", "NumericVerify")
_COMPILED = {
    "edgetpu-custom-op": ("the Edge TPU compiler", "the Edge TPU, an NPU"),
    "ethos-u": ("Vela", "an Arm Ethos-U NPU"),
    "NeutronGraph": ("NXP's Neutron converter", "an eIQ Neutron NPU"),
    "vsi-npu": ("VeriSilicon's tools", "a Vivante NPU"),
    "DISPATCH_OP": ("a LiteRT compiler plugin", "one vendor's NPU"),
}
_MEDIAPIPE_OPS = ("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D")


@check
def bad_file(case: Case) -> Iterator[Finding]:
    if claims := case.log.of("identifier", "bad_file"):
        size = f" ({len(case.model.content):,} bytes)" if case.model.content else ""
        yield Finding(
            rules.BAD_FILE,
            "error",
            "this file is a valid model, so the app loaded other bytes",
            file_loaded(claims[0]),
            f"Compare the size of the file inside the built app with this one's{size}. Store the asset uncompressed "
            '(noCompress "tflite"), and fetch it with Git LFS if the repository uses that.',
            claims=tuple(claims),
        )


@check
def foreign_ops(case: Case) -> Iterator[Finding]:
    custom = [site for site in case.sites() if site.node.is_custom and site.op not in _CUSTOM_OPS_IN_EVERY_RUNTIME]
    if flex := [site for site in custom if site.op.startswith("Flex")]:
        loops = any("TensorList" in site.op or "TensorArray" in site.op for site in flex)
        remedy = "Link the select-tf-ops library" + (
            ", or convert again with fixed shapes so that loops fuse" if loops else ""
        )
        yield _foreign(
            case,
            rules.FLEX,
            flex,
            "is a TensorFlow (Flex) op",
            "The converter let it through under SELECT_TF_OPS.",
            remedy,
        )
    others = [site for site in custom if not site.op.startswith("Flex")]
    if others and _runs_mediapipe_ops(case) and all(site.op in _MEDIAPIPE_OPS for site in others):
        yield _of_mediapipe(others)
    elif others:
        yield _foreign(
            case, rules.CUSTOM_OP, others, "is a custom op that the standard runtime lacks", *_origin(others[0].op)
        )


def _runs_mediapipe_ops(case: Case) -> bool:
    return not (case.target.micro or case.target.is_old or case.log.of("custom_op", "node"))


def _of_mediapipe(sites: list[Site]) -> Finding:
    return Finding(
        rules.CUSTOM_OP,
        "note",
        f"{sites[0]} is one of MediaPipe's ops",
        f"The model was judged with those ops. MediaPipe has them, and so has XNNPACK.{other_nodes_text(sites)}",
        "Keep XNNPACK on, or run it through MediaPipe.",
        repair=foreign_repair(sites),
        is_latent=True,
        **located(sites),
    )


def _origin(op: str) -> tuple[str, str]:
    if op in _COMPILED:
        compiler, npu = _COMPILED[op]
        return (
            f"It is a program that {compiler} compiled for {npu}, and it is opaque to all else.",
            "Run this file with that NPU's own delegate or driver. Anywhere else, use the model from before it was "
            "compiled",
        )
    if op in _MEDIAPIPE_OPS:
        return "It is MediaPipe's; outside it, only XNNPACK in recent releases runs it.", "Run it through MediaPipe"
    return "reflite does not know where it comes from.", "Register a kernel for it in the app"


def _foreign(case: Case, rule: Rule, sites: list[Site], title: str, origin: str, remedy: str) -> Finding:
    names = {site.op: site for site in reversed(sites)}
    claims = [c for c in case.log.of("custom_op") if c.op is None or c.op in names]
    claims += [*(case.log.of("flex") if rule is rules.FLEX else ()), *case.claims_at(sites)]
    blamed = case.claims_at(sites)
    sites = sorted(sites, key=lambda site: not (blamed and site.index == blamed[0].number("node")))
    ways = [f"{op}: {equivalent_of(site) or 'no builtin equivalent is known'}" for op, site in sorted(names.items())]
    return Finding(
        rule,
        "error" if claims else "warning",
        f"{sites[0]} {title}",
        f"{origin} The file has {len(sites)} such node{'s' * (len(sites) > 1)}. {'. '.join(ways[:20])}.",
        f"{remedy}.",
        repair=foreign_repair(sites),
        claims=tuple(claims),
        **located(sites),
    )


@check
def metadata(case: Case) -> Iterator[Finding]:
    count = len(case.model.main.outputs)
    has_metadata = any(name == "TFLITE_METADATA" for name, _ in case.model.metadata)
    for claim in case.log.of("metadata"):
        if contradiction(case.model, claim):
            continue
        if "none" in claim.fields:
            if has_metadata:
                continue
            cause = "The file has no TFLITE_METADATA, from which the library learns what each input and output is."
            remedy = "Add metadata with the library's metadata writer, or use the plain interpreter (`reflite info`)."
        elif claim.number("got") is None:
            lack = "Its metadata has no NormalizationOptions" if has_metadata else "It has no TFLITE_METADATA at all"
            cause = f"{lack}, and the library needs a mean and a deviation for a float input."
            remedy = "Add metadata with the mean and deviation that it was trained with; the file cannot tell them."
        elif claim.number("got") == count:
            cause = f"The library serves models with {claim.number('wanted')} outputs, and this one has {count}."
            remedy = "Use the Task that the model was made for, or the plain interpreter."
            if claim.number("wanted") == 4 and not any(case.sites("TFLite_Detection_PostProcess")):
                cause += " Four are what the detection post-processing op (NMS) gives, and the file has no such op."
                remedy = "Export it with TFLite_Detection_PostProcess, or run it with the plain interpreter."
                remedy += " Newer MediaPipe Tasks also take raw boxes and scores." if count == 2 else ""
        else:
            continue
        yield Finding(
            rules.METADATA, "error", "the model is valid, but not for this Task library", cause, remedy, claims=(claim,)
        )
