"""Runtimes that go wrong as a test tells them to, and start no process."""

import numpy as np

from reflite.assessment.budget import Budget
from reflite.assessment.case import Case
from reflite.assessment.reference import Reference
from reflite.backends.protocol import Backend, Failure, Run
from reflite.inputs.feed import feed_for
from reflite.issues.finding import Finding
from reflite.logs.claims import Claim, Log
from reflite.policy.outputs import Policy
from reflite.runtime.program import Program
from reflite.targets.target import Target
from tests.diagnose.faults import chain, node

F = np.float32
X = F([[1, -2, 3, 4]])
MODEL = chain([1, 4], node("ABS"), node("NEG"))
ONLY_NAN = chain([1, 4], node("SUB", 9.0), node("SQRT"))
CPU = Target()
GPU16, GPU32 = (Target(delegate="litert-gpu", precision=each) for each in ("fp16", "fp32"))
ERROR, NO_MEMORY = Failure("error", "no"), Failure("crash", "killed", out_of_memory=True)
CLAIM = Claim("node", "Node number 1 (NEG) failed to prepare", {"node": "1", "op": "NEG", "stage": "prepare"})


class Fake(Backend):
    """Each keyword is an op, with a factor for its results, a function of them, or the failure that it causes."""

    def __init__(self, target=CPU, is_real=True, **spoiled):
        self.target, self.is_real, self.spoiled = target, is_real, spoiled
        self.fidelity = "half" if target.uses_float16 else "reordered"
        self.inputs, self.state = [], None

    def remembering(self):
        twin = Fake(self.target, self.is_real, **self.spoiled)
        twin.inputs, twin.state = self.inputs, {}
        return twin

    def run(self, model, inputs, *, keep_all=False):
        self.inputs.append(inputs)
        program = Program(model)
        if self.state is not None:
            program.state.update(self.state)
            self.state = program.state
        frame = program.start(inputs, keep=keep_all)
        for step in program.steps(frame):
            if (change := self.spoiled.get(step.node.op)) is not None:
                value = step.outputs[-1]
                new = change(value) if callable(change) else in_turn(change)(value)
                if isinstance(new, Failure):
                    return Run(failure=new)
                step.frame.assign(step.node.outputs[-1], np.asarray(new, value.dtype))
        return Run({**frame.values, **dict(zip(model.main.outputs, frame.outputs, strict=True))})


def in_turn(*changes):
    """One factor or failure for each call, and the last for all later ones."""
    left = list(changes)

    def change(value):
        each = left.pop(0) if len(left) > 1 else left[0]
        return each if isinstance(each, Failure) else value * each

    return change


def case_of(model=MODEL, inputs=X, target=CPU, *, samples=None, tolerance=None, claims=(), real=True, **more):
    return Case(
        feed=feed_for(model, None if samples else inputs, samples=samples),
        target=target,
        log=Log("", tuple(claims)),
        policy=Policy(tolerance),
        budget=Budget(real_runtimes=real),
        reference=Reference(),
        **more,
    )


def finding(rule, severity="warning", at=None, **fields):
    return Finding(rule, severity, "title", "cause", "remedy", node=at, nodes=() if at is None else (at,), **fields)


def running_sum(*layers):
    """A model with state: it adds up its inputs, and hands the sum to the layers."""

    def summed(b, x):
        zeros, identity = np.zeros(4, F), np.eye(4, dtype=F)
        return b.op("RNN", x, identity, identity, zeros, b.variable([1, 4]))

    return chain([1, 4], summed, *layers)
