"""How soon the web UI is up, and how soon an edit shows. It needs Chromium on the PATH, and the `dev` extra.

python benchmarks/webui.py --starts 3 --edits 30
"""

import argparse
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from statistics import median

from playwright.sync_api import Page, sync_playwright

# From the key's event to the frame in which the exported YAML has the new value, by the page's own clock.
TIME_AN_EDIT = """async (value) => {
  const [field, yaml] = ["#option-max_completion_length", ".export pre"].map((each) => document.querySelector(each));
  const start = performance.now();
  field.value = value;
  field.dispatchEvent(new Event("input", { bubbles: true }));
  while (!yaml.textContent.includes(`max_completion_length: ${value}`)) await new Promise(requestAnimationFrame);
  await new Promise(requestAnimationFrame);
  return performance.now() - start;
}"""

_LATER_STAGES = {
    "the options are checked, and the exports work": ".export pre:has-text('num_generations: 2')",
    "the trainer has accepted them": ".messages .good",
}


def measure(page: Page, edits: int) -> tuple[dict[str, float], list[float]]:
    """Seconds from the command to each stage, and each edit's milliseconds."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        start, stages = time.perf_counter(), {}
        command = [sys.executable, "-m", "trl_ext.cli", "webui", "--port", str(port), "--runs_dir", folder]
        server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        try:
            if not (link := re.search(r"http://\S+", next(server.stdout or iter([""]), ""))):
                sys.exit("The server did not start.")
            stages["the link is printed"] = time.perf_counter() - start
            page.goto(link[0], wait_until="commit")
            page.fill("#option-num_generations", "2")
            stages["the form has taken an edit"] = time.perf_counter() - start
            page.click("[data-do=start]", trial=True)
            stages["Start takes a click"] = time.perf_counter() - start
            for stage, selector in _LATER_STAGES.items():
                page.wait_for_selector(selector)
                stages[stage] = time.perf_counter() - start
            return stages, [page.evaluate(TIME_AN_EDIT, 100 + edit) for edit in range(edits)]
        finally:
            server.terminate()
            server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--edits", type=int, default=30)
    flags = parser.parse_args()
    results = []
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or sys.exit("Chromium is not on the PATH.")
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])
        for _ in range(flags.starts):
            with browser.new_context() as context:  # with an empty cache
                context.set_default_timeout(300_000)
                results.append(measure(context.new_page(), flags.edits))
    for stage in results[0][0]:
        seconds = [stages[stage] for stages, _ in results]
        print(f"{stage}: median {median(seconds):.1f} s, slowest {max(seconds):.1f} s")
    times = [each for _, edits in results for each in edits]
    print(f"an edit shows: median {median(times):.0f} ms, slowest {max(times):.0f} ms, of {len(times)}")


if __name__ == "__main__":
    main()
