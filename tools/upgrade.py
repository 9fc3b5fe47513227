"""Write constraints.txt: the versions that pip would choose today for a new environment."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
HEADER = "# The versions that `make` installs. `make upgrade` moves them to the latest releases.\n"


def main() -> None:
    plan = ["install", "--quiet", "--dry-run", "--ignore-installed", "--report", "-"]
    wanted = ["--editable", f"{ROOT}[dev]", "opencv-python-headless"]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "pip", *plan, *wanted]))
    packages = (each["metadata"] for each in report["install"] if not each["is_direct"])
    pins = sorted(f"{package['name'].lower()}=={package['version']}\n" for package in packages)
    (ROOT / "constraints.txt").write_text(HEADER + "".join(pins))


if __name__ == "__main__":
    main()
