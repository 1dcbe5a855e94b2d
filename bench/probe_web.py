"""Measure LiteRT.js: `python -m bench.probe_web FOLDER`, after `npm install @litertjs/core` in that folder.

Headless Chromium opens one page for each model, from the disk, in a namespace without a network.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import reflite
from bench.probe_models import OFFLINE, WEB, record

_PAGE = """<script type="importmap">{"imports": {"@litertjs/wasm-utils": "PACKAGES/wasm-utils/dist/index.js"}}</script>
<script type="module">
import { loadLiteRt, loadAndCompile, Tensor } from "PACKAGES/core/dist/index.js";
const job = JOB, arrays = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array };
let reply;
try {
  await loadLiteRt("PACKAGES/core/wasm/");
  const model = await loadAndCompile(new Uint8Array(job.model), { accelerator: "wasm" });
  const [output] = await model.run(job.inputs.map((x) => new Tensor(arrays[x.dtype].from(x.values), x.shape)));
  reply = { values: [...(await output.data())] };
} catch (error) {
  reply = { said: String(error) };
}
console.log("REPLY" + JSON.stringify(reply) + "END");
</script>"""
_CHROMIUM = ["chromium", "--headless", "--no-sandbox", "--allow-file-access-from-files", "--enable-logging=stderr"]


def _log_of(command):
    """Up to the page's reply."""
    log = ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as browser:
        for line in browser.stderr:
            log += line
            if "REPLY" in line:
                browser.terminate()
    return log


def result_in_browser(packages, model, inputs):
    given = [{"dtype": x.dtype.name, "shape": x.shape, "values": x.ravel().tolist()} for x in inputs]
    job = json.dumps({"model": list(reflite.to_bytes(model)), "inputs": given})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (page := Path(folder, "page.html")).write_text(_PAGE.replace("PACKAGES", packages.as_uri()).replace("JOB", job))
        log = _log_of([*OFFLINE, "timeout", "60", *_CHROMIUM, f"--user-data-dir={folder}", page.as_uri()])
    reply = json.loads(re.search(r"REPLY(\{.*\})END", log)[1])
    if "said" in reply:
        return {"result": "fails", "said": " ".join([reply["said"], *re.findall(r'"(ERROR: .*?)", source', log)[:1]])}
    wanted = reflite.run(model, inputs)[0].ravel()
    is_right = len(reply["values"]) == wanted.size and np.allclose(reply["values"], wanted, atol=1e-4)
    return {"result": "right" if is_right else "wrong"}


def main(folder):
    packages, results = Path(folder, "node_modules", "@litertjs").resolve(), {}
    for name, build in WEB.items():
        results[name] = result_in_browser(packages, *build())
        print(name, results[name], flush=True)
    record("web", json.loads((packages / "core" / "package.json").read_text())["version"], results)


if __name__ == "__main__":
    main(sys.argv[1])
