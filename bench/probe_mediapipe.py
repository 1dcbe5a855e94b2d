"""Measure MediaPipe's vision Tasks: `python -m bench.probe_mediapipe PYTHON`, where that Python has the wheel.

The wheel sends usage figures, so it is started only in a namespace without a network.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import reflite
from bench.probe_models import MEDIAPIPE, OFFLINE, record

_GREY = 100
_IN_MEDIAPIPE = f"""
import json, os, sys
import mediapipe as mp, numpy as np
from mediapipe.tasks.python import BaseOptions, vision

path, task, channels = sys.argv[1:]
reply = {{"version": mp.__version__}}
form = mp.ImageFormat.SRGBA if channels == "4" else mp.ImageFormat.SRGB
image = mp.Image(form, np.full((8, 8, 4 if channels == "4" else 3), {_GREY}, np.uint8))
try:
    made = getattr(vision, task).create_from_options(getattr(vision, task + "Options")(BaseOptions(path)))
    result = made.detect(image) if task == "ObjectDetector" else made.classify(image)
    reply["scores"] = [each.score for each in result.classifications[0].categories]
except Exception as error:
    reply["said"] = " ".join(str(error).split())[:240]
print(json.dumps(reply), flush=True)
os._exit(0)
"""


def main(python):
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, build in MEDIAPIPE.items():
            model, _ = build()
            reflite.save(model, path := Path(folder, "model.tflite"))
            task = "ObjectDetector" if len(model.main.outputs) > 1 else "ImageClassifier"
            channels = str(model.main.tensors[model.main.inputs[0]].shape[-1])
            command = [*OFFLINE, python, "-I", "-c", _IN_MEDIAPIPE, path, task, channels]
            reply = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout)
            if "said" in reply:
                results[name] = {"result": "fails", "said": reply["said"]}
            else:  # each model gives the mean of each channel, in 0..1
                results[name] = {"result": "right" if np.allclose(reply["scores"], _GREY / 255, 0.02) else "wrong"}
            print(name, results[name], flush=True)
    record("mediapipe", reply["version"], results)


if __name__ == "__main__":
    main(sys.argv[1])
