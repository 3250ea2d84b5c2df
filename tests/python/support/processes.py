"""Python processes that see what this one sees."""

import os
import subprocess
import sys


def python(*arguments, cwd=None, **environment):
    """The output of a run that has to succeed."""
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"PYTHONPATH": search_path, "PYTHONDONTWRITEBYTECODE": "1"} | environment
    result = subprocess.run([sys.executable, *arguments], env=environment, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
