"""CompiledModel shows inner tensors by a second run, which must not blame a sound model for its own failure."""

import numpy as np
import pytest

from reflite.backends.process.accelerator import CompiledModel
from reflite.backends.protocol import Run
from reflite.targets.target import Target
from tests.diagnose.faults import chain, node


@pytest.mark.parametrize(
    ("logs", "shown"), [(["", ""], 2), (["", "Validation error"], 1), (["Validation error", "Validation error"], 2)]
)
def test_they_are_dropped_if_asking_for_them_breaks_a_shader(logs, shown):
    class Scripted(CompiledModel):
        log, script = "", iter(logs)

        def start(self):
            pass

        def _run(self, model, inputs, outputs):
            self.log = next(self.script)
            return Run(dict.fromkeys(outputs, np.zeros(4)))

    run = Scripted(Target(), "scripted", 1).run(chain([4], node("ABS"), node("NEG")), [np.ones(4)], keep_all=True)
    assert len(run.tensors) == shown
