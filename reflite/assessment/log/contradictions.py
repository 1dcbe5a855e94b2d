"""Testing each claim of a log against the file, to tell whether the log is of this file at all."""

import re
from collections.abc import Sequence
from dataclasses import replace

from reflite.assessment.case import Case
from reflite.assessment.log.pointers import pointed_at
from reflite.assessment.log.without_model import before_any_model
from reflite.issues import rules
from reflite.issues.effect import Effect
from reflite.issues.finding import Finding, listed
from reflite.logs.buffers import CALLER_CLAIMS, tensors_meant
from reflite.logs.claims import Claim, Log
from reflite.logs.mentions import failing_lines, own_lines
from reflite.logs.phases import library_of, phase_of
from reflite.model.graph import ABSENT, Model
from reflite.targets.releases import RELEASES
from reflite.targets.versions import releases_accepting

# Lines that follow from others, or that say nothing of the file.
INCIDENTAL = ("delegate_node", "gpu_count", "gpu_list", "no_opencl")
_UNKNOWN_RULES = ("tool_error", "delegate_node")


def contradiction(model: Model, claim: Claim) -> str | None:
    """Why the claim cannot be true of this file. None if it can."""
    graph, op = model.main, claim.op
    nodes = [node for _, _, node in model.all_nodes() if node.op == op]
    if op and not nodes and claim.kind != "delegate_node" and all(code.op != op for code in model.unused_codes):
        return f"there is no {op}"
    if claim.kind in CALLER_CLAIMS and not tensors_meant(model, claim):
        return f'no input or output fits "{claim.quote}"'
    if claim.kind == "node" and (index := claim.number("node")) is not None:
        there = [g.nodes[index].op for g in model.subgraphs if index < len(g.nodes)]
        return (
            None
            if op in there or (there and not op)
            else f"node {index} is {there[0] if there else 'past the end'}" + (f", not {op}" if op else "")
        )
    if claim.kind == "op_version" and claim.number("version") not in (
        None,
        *(n.version for n in (*nodes, *model.unused_codes)),
    ):
        return f"no {op} has version {claim.number('version')}"
    takes_floats = any(graph.tensors[index].dtype.kind == "f" for index in graph.inputs)
    if claim.kind == "metadata" and "floats" in claim.fields and not takes_floats:
        return "no input is float32"
    if claim.kind == "flex" and not any(node.op.startswith("Flex") for _, _, node in model.all_nodes()):
        return "there is no TensorFlow op"
    if claim.kind in ("dynamic", "lacks_data") and (claim.number("tensor") or 0) >= len(graph.tensors):
        return f"there is no tensor {claim.number('tensor')}"
    if match := re.search(r"node has (\d+) runtime input", claim.quote) if nodes else None:
        counts = {
            sum(t != ABSENT and not graph.tensors[t].is_constant for t in n.inputs) for n in graph.nodes if n.op == op
        }
        return None if int(match[1]) in counts else f"no {op} has {match[1]} runtime inputs"
    if match := re.search(r"value is a constant tensor: (\d+)", claim.quote):
        index = int(match[1])
        if index >= len(graph.tensors) or not graph.tensors[index].is_constant:
            origin = graph.origin(index) if index < len(graph.tensors) else "not there"
            return f"tensor {index} is {origin}, not a constant"
    return None


def foreign_log(case: Case) -> Finding | None:
    """A finding if the log says things that are false of this file, and nothing that is true of it."""
    testable = [claim for claim in case.log.claims if claim.kind not in INCIDENTAL]
    reasons = [contradiction(case.model, claim) for claim in testable]
    if not reasons or not all(reasons):
        return None
    if misread := _misread_as_add(case.model, testable[0]):
        return misread
    count = len(case.model.main.nodes)
    totals = [(claim.number("gpu") or 0) + (claim.number("cpu") or 0) for claim in case.log.of("gpu_count")]
    same_size = count in (*totals, *(claim.number("node") for claim in case.log.of("delegate_node")))
    mixed = "a mixed build, whose headers and libraries come from different releases, so that it misreads the tensors"
    return Finding(
        rules.FOREIGN_LOG,
        "error",
        "the log does not match this file",
        f"In this file, {listed(list(dict.fromkeys(reasons)))}. "
        + (
            f"Yet the log counts this file's {count} nodes, which points to {mixed}."
            if same_size
            else f"The app loaded another file, or is {mixed}."
        ),
        "Do not edit the model. Check which file the app loads, and build every TFLite library from one release.",
        claims=case.log.claims,
    )


def _misread_as_add(model: Model, claim: Claim) -> Finding | None:
    """ADD is op code 0, which is what a runtime reads from a field that is missing."""
    index, nodes = claim.number("node"), model.main.nodes
    if claim.op != "ADD" or index is None or index >= len(nodes) or "NumInputs" not in claim.check:
        return None
    if claim.mismatch != (len(nodes[index].inputs), 2):
        return None
    return Finding(
        rules.OP_VERSION,
        "error",
        f"the app's runtime takes node {index} ({nodes[index].op}) for an ADD",
        f"That node has the {len(nodes[index].inputs)} inputs that the log counts. ADD is op code 0. A runtime before "
        "2.4 reads that where a file holds its op codes only in the newer field.",
        "Ship a newer runtime.",
        node=index,
        op=nodes[index].op,
        claims=(claim,),
    )


def left_in_the_log(case: Case, findings: Sequence[Finding], has_log: bool) -> list[Finding]:
    """A finding for the lines that no other accounts for."""
    covered = [claim for finding in findings for claim in finding.claims]
    left = [claim for claim in case.log.claims if claim not in covered and claim.kind not in INCIDENTAL]
    if not left and not covered:
        left = list(case.log.of("delegate_node"))
    errors = [finding for finding in findings if finding.severity == "error"]
    if left:
        # Errors that are printed after the real one are often only its fallout.
        finding, is_fallout = _unexplained(case, left), any(error.claims for error in errors)
    elif has_log and not case.log.claims:
        finding, is_fallout = _unread(case.log), bool(errors)
    else:
        return []
    if finding.rule is rules.BUILD:
        return [finding]
    if not is_fallout and all(claim.kind in _UNKNOWN_RULES for claim in left):
        return [pointed_at(case, left) or finding]
    # A log that was not read stays a doubt: the faults that were found may be others than the app's.
    effect: Effect = "none" if left else finding.effect
    return [replace(finding, severity="note", own_effect=effect) if is_fallout else finding]


def _unexplained(case: Case, claims: Sequence[Claim]) -> Finding:
    """What was ruled out for claims that no check accounts for, and what to try next."""
    claim = claims[0]
    untrue = contradiction(case.model, claim)
    tried, advice = "No check of the file bears on it.", "Run `reflite diff --against RELEASE` with the app's release."
    if untrue:
        tried, advice = f"It is not true here: {untrue}.", "The log may mix runs of several models."
    elif claim.kind == "node" and claim.fields["stage"] == "prepare":
        refused = any(error.index == claim.number("node") for error in case.plan.errors)
        tried = "reflite refuses that node too, but with other numbers." if refused else "The node prepares as stored."
        tried += " No known bug of an old release, and no likely resize, reproduces the log."
        advice = f"Give the app's input sizes with --shape. {advice}"
    elif claim.kind == "node":
        tried = "The model was not run." if case.static else "No run in reflite failed at that node."
        advice = "If it depends on the values, save the input that fails, and give it with --input."
    elif "late" in claim.fields:
        tried = "That only follows a failure of AllocateTensors(), whose own message comes earlier."
        advice = "Give the log from the start. Check the op resolver and the arena's size."
    elif claim.kind in ("xnnpack", "arm_nn") or "XNNPack" in claim.quote:
        tried = "No scale or bias in the file breaks a known limit of that delegate, and no likely resize fails."
        advice = (
            "Turn the delegate off, which restores the kernel's own message, or run `reflite diff --against xnnpack`."
        )
    elif case.log.tool and claim.kind not in ("op_version", "no_interpreter"):
        tried = f"That is from {case.log.tool}, whose rules reflite does not know."
        advice = "To find the node, let `reflite reduce --command` shrink the model for as long as that tool fails."
    elif claim.kind.startswith("gpu") or claim.kind == "dynamic" or "Gpu" in claim.quote:
        tried = "The delegate that reflite emulates does not say this of the file; the app's may be older."
        advice = "Compare the log with `reflite gpu`, and give the app's input sizes with --shape."
    elif claim.kind == "no_interpreter" and (newest := _newest_op(case.model)):
        tried = f"The log hides why. The likeliest cause is a runtime that is too old: {newest}."
        advice = (
            "Name the app's runtime or plugin with --runtime, such as tflite_flutter@0.11, to test and repair that."
        )
    elif claim.kind in ("op_version", "no_interpreter"):
        tried = "Every release that reflite knows loads that op."
        advice = (
            "The app has a reduced op resolver or a runtime before 2.7. Otherwise, name its release with --runtime."
        )
    words = f' The kernel\'s own words are "{claim.check}".' if claim.check else ""
    return Finding(
        rules.UNEXPLAINED,
        "warning",
        "the file and the log cannot decide this",
        f'The log says "{claim.quote}".{words} {tried}',
        advice,
        claims=tuple(claims),
    )


def _newest_op(model: Model) -> str | None:
    """What needs the newest release, unless every one loads the file."""
    codes = sorted({(node.op, node.version) for _, _, node in model.all_nodes()})
    firsts = [(able[0], *code) for code in codes if (able := releases_accepting(*code)) and able[0] != RELEASES[0]]
    if not firsts:
        return None
    release, op, version = max(firsts)
    return f"the file has version {version} of {op}, which loads only from {release} on"


def _unread(log: Log) -> Finding:
    """A log without a line that reflite knows. That is no clean bill."""
    line = next(iter(failing_lines(log.text) or own_lines(log.text)), None)
    if line is None:
        title = "the log holds no error that reflite can see"
        return Finding(
            rules.UNEXPLAINED, "note", title, "Only the model was examined.", "Give the whole log.", own_effect="none"
        )
    if unbuilt := before_any_model(log):
        return unbuilt
    writer, phase = log.tool or library_of(log.text), phase_of(log.text)
    when = f" It fails {phase.words}." if phase else ""
    advice = phase.advice if phase else "If the fault may be the app's, `reflite info` says what it must pass."
    return Finding(
        rules.UNEXPLAINED,
        "warning",
        f"reflite cannot read this log{f' of {writer}' if writer else ''}",
        f'It says "{line[:300]}".{when} reflite does not know that message, so it examined only the model.',
        f"If this is not the log's first error, give that too. {advice} If a command shows the failure, "
        "`reflite reduce --command` finds the nodes that cause it.",
    )
