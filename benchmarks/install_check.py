"""Install a wheel and a git URL, each in a new environment, and compare `forgetmark verify` with `lm_eval` in both.

    python -m benchmarks.install_check

The wheel holds the working tree, and the git URL the last commit. Each environment takes about 6 GB while it lasts.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from forgetmark_eval.fingerprint.file import save_fingerprint
from tests.support.tiny import fingerprint_for, save_tiny

REPOSITORY = Path(__file__).resolve().parent.parent
ACCESS = {"forgetmark_fsr": "gray", "forgetmark_fsr_blackbox": "black"}
NOT_METRICS = {"format_version", "reason"}


def run(folder: Path, *command: str | Path, status: int = 0) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode != status:
        sys.exit(f"{' '.join(map(str, command))} gave status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def save_inputs(folder: Path) -> None:
    """The suspect is not the target, so that no score is the stored one."""
    save_tiny(folder / "suspect", seed=2)
    save_fingerprint(fingerprint_for(save_tiny(folder / "target")), folder / "fingerprint.json")


def install(folder: Path, requirement: str) -> Path:
    run(folder, sys.executable, "-m", "venv", "environment")
    programs = folder / "environment" / "bin"
    run(folder, programs / "pip", "install", "--no-compile", requirement)
    return programs


def check(name: str, folder: Path, programs: Path, metadata: str) -> None:
    lm_eval = [
        programs / "lm_eval",
        "--model_args",
        "pretrained=suspect",
        "--device",
        "cpu",
        "--tasks",
        ",".join(ACCESS),
    ]
    run(folder, *lm_eval, "--metadata", metadata, "--output_path", name)
    (path,) = (folder / name).rglob("results_*.json")
    results = json.loads(path.read_text())["results"]
    for task, access in ACCESS.items():
        options = ["--fingerprint", "fingerprint.json", "--access", access, "--device", "cpu", "--json"]
        figures = json.loads(run(folder, programs / "forgetmark", "verify", "suspect", *options).stdout)
        names = sorted(figures.keys() - NOT_METRICS)
        if differing := [figure for figure in names if results[task][f"{figure},none"] != figures[figure]]:
            sys.exit(f"{name}: {task} and verify differ in {', '.join(differing)}")
        print(f"{name}: {task} equals verify in all {len(names)} figures (p = {figures['p_value']:.4g})", flush=True)

    errors = run(folder, *lm_eval, "--metadata", "fingerprint=missing.json", status=1).stderr
    if "Traceback" in errors:
        sys.exit(f"{name}: a missing fingerprint gives a traceback:\n{errors}")
    print(f"{name}: a missing fingerprint gives: {errors.splitlines()[-1]}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        save_inputs(folder)
        run(folder, sys.executable, "-m", "build", "--outdir", "dist", REPOSITORY)
        (wheel,) = folder.glob("dist/*.whl")
        # One spelling of --metadata for each.
        for name, requirement, metadata in (
            ("wheel", str(wheel), "fingerprint=fingerprint.json"),
            ("git", f"git+{REPOSITORY.as_uri()}", '{"fingerprint": "fingerprint.json"}'),
        ):
            programs = install(folder, requirement)
            check(name, folder, programs, metadata)
            shutil.rmtree(programs.parent)


if __name__ == "__main__":
    main()
