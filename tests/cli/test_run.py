import json
import os

import pytest

from tests.cli.commands import run_cli_error, run_python

PROGRAM = """
import json, subprocess, sys
child = subprocess.check_output([sys.executable, "-c", "import sys; print('hf_rope_ext' in sys.modules)"], text=True)
marker = getattr(sys, "site_marker", None)
print(json.dumps([__name__, sys.argv[1:], "hf_rope_ext" in sys.modules, child.strip(), marker]))
sys.exit(7)
"""


@pytest.mark.parametrize("launch_arguments", [["program.py"], ["-m", "program"], ["python", "program.py"]])
def test_run_imports_plugin_in_program_and_child_processes(tmp_path, launch_arguments):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.site_marker = 'ran too'")
    python_path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    arguments = ["--help", "-m", "two words", "--", "--json"]
    result = run_python(
        "-m", "hf_rope_ext", "run", *launch_arguments, *arguments, cwd=tmp_path, environment={"PYTHONPATH": python_path}
    )
    assert (result.returncode, result.stderr) == (7, "")
    assert json.loads(result.stdout) == ["__main__", arguments, True, "True", "ran too"]


def test_run_rejects_missing_program():
    assert "no script or command 'missing.py'" in run_cli_error("run", "missing.py")
    assert "no module 'missing.part'" in run_cli_error("run", "-m", "missing.part")
