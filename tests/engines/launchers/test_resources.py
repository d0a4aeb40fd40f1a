import subprocess
import sys

from engines.launchers.resources import is_free, reserved_port

RESERVE = """
import sys
from engines.launchers.resources import reserved_port
with reserved_port(int(sys.argv[1])):
    pass
"""


def reserve_elsewhere(port):
    return subprocess.run([sys.executable, "-c", RESERVE, str(port)], capture_output=True, text=True)


def test_a_reserved_port_is_free_for_its_engine_and_taken_for_another_harness():
    with reserved_port(None) as port:
        assert is_free(port)
        assert f"Port {port} is taken" in reserve_elsewhere(port).stderr
    assert reserve_elsewhere(port).returncode == 0
