import shlex
import subprocess
import sys


def test_the_demo_shows_both_policies_and_keep_prints_a_curl_line_that_works():
    command = [sys.executable, "-m", "router", "demo", "--seconds", "5", "--keep"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            lines = []
            while not (line := demo.stdout.readline()).startswith("curl"):
                assert line, lines
                lines.append(line)
            answer = subprocess.run(shlex.split(line), capture_output=True, text=True).stdout
        finally:
            demo.terminate()
    (reuse,) = [line.replace("%", "").split()[2:] for line in lines if "Token reuse" in line]
    assert float(reuse[1]) > float(reuse[0]) + 10
    (turns,) = [line.split()[3:] for line in lines if "Turns a second" in line]
    assert len(turns) == 2 and min(map(float, turns)) > 0
    assert "X-Warmroute-Reason" in answer and " one two" in answer and demo.returncode == 0
