"""The two things that setup.cfg cannot say: find packages under mapped folders, and install a .start file."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py
from setuptools.config.setupcfg import read_configuration

START_UP_FILE = "forgetmark_lm_eval_hook.start"


class BuildWithStartUpFile(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel drops build_lib, and keeps what is written to install_lib.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file(START_UP_FILE, str(Path(folder, START_UP_FILE)))


def mapped_packages() -> list[str]:
    packages = []
    for name, folder in read_configuration("setup.cfg")["options"]["package_dir"].items():
        packages += [name, *(f"{name}.{child}" for child in find_packages(folder))]
    return packages


setup(packages=mapped_packages(), cmdclass={"build_py": BuildWithStartUpFile})
