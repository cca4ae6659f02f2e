"""Prints, as a CMake list, the folder, version, commit and platform of the Paddle to build for."""

import importlib.metadata
import importlib.util
import runpy
import site
import sys
import sysconfig
from pathlib import Path


def refuse_to_replace_another_paddle(root: Path) -> None:
    """pip's isolated build gets the CPU wheel, which the extra `paddle` unpacks over any other.

    pip builds before it installs, so this is in time.
    """
    folders = [sysconfig.get_path("platlib")]
    if sys.prefix == sys.base_prefix:
        folders.append(site.getusersitepackages())
    if root.parent.resolve() in [Path(folder).resolve() for folder in folders]:
        return
    for package in importlib.metadata.distributions(path=folders):
        if package.name.replace("_", "-").startswith("paddlepaddle-"):
            sys.exit(
                f"{package.name} is installed, but this build would be for another Paddle. Install "
                "scikit-build-core, nanobind and cmeel-eigen, then run "
                "`pip install --no-build-isolation .`, without the extras `paddle` and `demo`."
            )


def main() -> None:
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        sys.exit(f"{sys.executable} cannot find Paddle. Install paddlepaddle.")
    root = Path(spec.origin).parent
    # The version file alone: importing Paddle is slow, and a GPU build may want a driver.
    version = runpy.run_path(str(root / "version" / "__init__.py"))

    def has(key: str) -> bool:
        return str(version.get(key)) not in ("False", "None", "")

    platform = "hip" if has("hip_version") else "cuda" if has("cuda_version") else "cpu"
    if platform == "cpu":
        refuse_to_replace_another_paddle(root)
    print(root, version["full_version"], version["commit"], platform, sep=";", end="")


if __name__ == "__main__":
    main()
