"""The table and the log messages of the target's stack."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from reflite.assessment.case import Case, check
from reflite.issues.finding import Finding
from reflite.logs.claims import Claim, Log
from reflite.targets.stack import all_stacks
from reflite.targets.target import Target


@check
def stack_table(case: Case) -> Iterator[Finding]:
    target = case.target
    if target.stack:
        yield from target.stack.table(case)
    elif not (target.delegate or target.micro or target.is_old):
        for each in all_stacks().values():
            for finding in each.warnings(case):
                remedy = f"{finding.remedy} If the app uses {each.label}, add --runtime {each.name}."
                yield replace(finding, severity="note", own_effect="none", remedy=remedy, repair=None)


def with_the_stack_of_the_log(case: Case) -> Case:
    """A stack that builds on another has its messages too. Of those that explain the most lines, the plainest wins."""
    log, target = case.log, case.target
    if not log.text or not (target.stack or target == Target()):
        return case
    stacks = [target.stack] if target.stack else list(all_stacks().values())
    said = {each: claims_in(log, each.messages) for each in stacks}
    best = max(stacks, key=lambda each: (len(said[each]), -len(each.messages)))
    if not said[best]:
        return case
    return replace(case, target=replace(target, stack=best), log=replace(log, claims=(*log.claims, *said[best])))


def claims_in(log: Log, patterns: Sequence[str]) -> tuple[Claim, ...]:
    text = " ".join(log.text.split())
    return tuple(Claim("stack", match[0], {}) for pattern in patterns if (match := re.search(pattern, text)))
