"""Run real engines so that they reach nothing but loopback, and end with the test."""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from contextlib import contextmanager, suppress
from importlib.metadata import distribution
from pathlib import Path

QUIET = {
    "DO_NOT_TRACK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}
EXAMPLE = Path(__file__).parents[1] / "examples" / "quickstart"


def private_environment(home):
    (home / ".flwr").mkdir(parents=True, exist_ok=True)
    # With this file present, Ray does not query cloud metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | QUIET | {"HOME": str(home), "FLWR_HOME": str(home / ".flwr"), "PATH": path}


def without_our_package(folder):
    """Variables under which Flower's programs have all that is installed here but flwr_nmi."""
    venv.create(folder, symlinks=True)
    client = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "flwr_nmi" not in entry.name:
            (client / entry.name).symlink_to(entry)
    python = folder / "bin" / "python"
    for entry in distribution("flwr").entry_points.select(group="console_scripts"):
        script = folder / "bin" / entry.name
        script.write_text(f"#!{python}\nfrom {entry.module} import {entry.attr}\n{entry.attr}()\n")
        script.chmod(0o755)
    variables = {"PATH": f"{folder / 'bin'}{os.pathsep}{os.defpath}", "PYTHONPATH": ""}
    check = [python, "-c", "import flwr_nmi"]
    found = subprocess.run(check, env=variables, cwd=folder, capture_output=True, text=True)
    assert "No module named 'flwr_nmi'" in found.stderr
    return variables


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def server(home, program, *options, gently=True, variables=None):
    """Yields the port of a Flower server that listens on loopback."""
    port = free_port()
    environment = private_environment(home) | (variables or {})
    command = [program, "--insecure", "--host", "127.0.0.1", "--port", str(port), *options]
    with (home / "output.txt").open("w") as output:
        process = subprocess.Popen(
            command, env=environment, cwd=home, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 90
        while not _is_listening(port):
            assert process.poll() is None, (home / "output.txt").read_text()
            assert time.monotonic() < deadline, f"{program} did not start"
            time.sleep(0.2)
        yield port
    finally:
        if gently:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_example(home, port, run_config, *options, app=EXAMPLE):
    """`flwr run` the example on the SuperLink at `port`, and return what it printed."""
    environment = private_environment(home)
    connection = f'[superlink.test]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    (home / ".flwr" / "config.toml").write_text(f'[superlink]\ndefault = "test"\n{connection}')
    command = ["flwr", "run", app, "test", "--stream", "--run-config", run_config, *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
