"""Follows pages of the manual in the working folder: `python follow_page.py PAGE...`.

A code block after `<!-- run -->` is run, as shell or as Python. One after `<!-- file: NAME -->` is saved as that file.
"""

import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^<!-- (?:run|file: (\S+)) -->\n```(\w+)\n(.*?)^```", re.M | re.S)
COMMANDS = {"sh": ["bash", "-euxc"], "python": ["python", "-c"]}


def follow(page):
    blocks = BLOCK.findall(page.read_text())
    assert blocks, f"{page} has nothing to run"
    for name, language, code in blocks:
        if name:
            Path(name).write_text(code)
        else:
            subprocess.run([*COMMANDS[language], code], check=True)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        follow(Path(argument))
