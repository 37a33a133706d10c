# Set-up: installs what this notebook lacks, and upgrades an older rlfleet. Nothing else changes.
def install_missing(needs: dict[str, str], version: str) -> None:
    """``needs`` maps each module to what pip should install, and ``version`` is rlfleet's."""
    import importlib.metadata
    import importlib.util
    import json
    import os
    import re
    import shutil
    import subprocess
    import sys
    import tempfile

    def numbers(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)]

    def is_outdated(package: importlib.metadata.Distribution) -> bool:
        # An editable install runs the code of your clone, whatever version it has recorded.
        source = json.loads(package.read_text("direct_url.json") or "{}")
        editable = source.get("dir_info", {}).get("editable")
        return not editable and numbers(package.version) < numbers(version)

    def uploaded_wheel() -> str:
        """The newest wheel in this folder, if it is new enough."""
        wheels = [name for name in os.listdir() if re.fullmatch(r"rlfleet-[\d.]+-.*\.whl", name)]
        recent = [name for name in wheels if numbers(name.split("-")[1]) >= numbers(version)]
        if not recent:
            return ""
        newest = max(recent, key=numbers)
        # A browser may have added " (1)" to the name, which pip would refuse.
        proper = f"rlfleet-{newest.split('-')[1]}-py3-none-any.whl"
        return shutil.copy(newest, os.path.join(tempfile.mkdtemp(), proper))

    # A folder that only shares the name, such as a clone, has no origin.
    found = {name: importlib.util.find_spec(name) for name in needs}
    missing = {name for name, spec in found.items() if not (spec and spec.origin)}
    installed = next(iter(importlib.metadata.distributions(name="rlfleet")), None)
    upgrade = installed and is_outdated(installed)
    wanted = [needs[name] for name in sorted(missing - {"rlfleet"})]
    if upgrade or "rlfleet" in missing:
        wanted.append(uploaded_wheel() or needs["rlfleet"])
    if "" in wanted:
        raise ModuleNotFoundError(
            f"This notebook needs rlfleet {version} or later. Download the package's wheel from "
            f"the top of this lesson's page, put it in {os.getcwd()} (in Colab, upload it to the "
            "Files pane), and run this cell again. If you have a clone of the course, you can "
            "run `%pip install path/to/the/clone` instead."
        )
    if not wanted:
        return
    # Hold every other installed package at its version, so that no restart is needed.
    versions = {}
    for package in importlib.metadata.distributions():
        if re.fullmatch(r"\d+(\.\d+)*((a|b|rc|\.post|\.dev)\d+)*(\+\w+)?", package.version or ""):
            versions.setdefault(re.sub(r"[-_.]+", "-", package.name).lower(), package.version)
    versions.pop("rlfleet", None)
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/held.txt", "w") as held:
            held.writelines(f"{name}=={number}\n" for name, number in versions.items())
        command = [sys.executable, "-m", "pip", "install", "-q", "-c", held.name, *wanted]
        pip = subprocess.run(command, capture_output=True, text=True)
    if pip.returncode:
        raise RuntimeError(f"pip could not install {wanted}:\n{pip.stdout}{pip.stderr}")
    importlib.invalidate_caches()
    if upgrade and "rlfleet" in sys.modules:
        raise RuntimeError(
            "rlfleet has been upgraded, but this kernel has already imported the older version. "
            "Restart the kernel, and run this cell again."
        )
