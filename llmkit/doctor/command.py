"""Runs every check, and prints the results."""

import json

import msgspec

from llmkit.config.doctor import DoctorConfig
from llmkit.config.engine import EngineConfig
from llmkit.doctor import system, workers
from llmkit.doctor.check import Check
from llmkit.doctor.environment import describe_environment
from llmkit.doctor.fit import check_fit
from llmkit.util.display import Display
from llmkit.util.progress import ProgressBar

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


def run(config: DoctorConfig) -> bool:
    """Check this machine, print the results, and return whether no check failed."""
    environment = describe_environment()
    checks = [
        system.check_devices(),
        system.check_shared_memory(),
        system.check_memory(),
        system.check_open_files(),
        system.check_dump_folder(config.dump_dir),
    ]
    with ProgressBar() as bar:
        bar.show("Checking the kernels", 0, 0)
        checks.append(workers.check_kernels(config))
        bar.show("Checking a collective", 0, 0)
        checks.append(workers.check_collective(config))
    if config.json:
        print(
            json.dumps(
                {"environment": environment, "checks": msgspec.to_builtins(checks)}, indent=2
            )
        )
    else:
        _show(Display(), environment, checks)
    return all(check.status != "failed" for check in checks)


def run_for_model(config: DoctorConfig, engine: EngineConfig) -> bool:
    """Print whether the model fits in memory, and return that answer."""
    fit, checks = check_fit(engine, config.device_memory)
    if config.json:
        print(json.dumps(msgspec.to_builtins({"model": fit, "checks": checks}), indent=2))
    else:
        display = Display()
        display.line(f"{engine.model.model} {'fits' if fit.fits else 'does not fit'}", "bold")
        _show_checks(display, checks)
    return fit.fits


def _show(display: Display, environment: dict[str, str], checks: list[Check]) -> None:
    display.line("Environment", "bold")
    width = max(map(len, environment))
    for name, value in environment.items():
        display.line(f"  {name:{width}}  {value}")
    display.heading("Checks")
    _show_checks(display, checks)


def _show_checks(display: Display, checks: list[Check]) -> None:
    for check in checks:
        display.line(f"  {check.status:8} {check.name:12} {check.found}", _STYLES[check.status])
        if check.remedy:
            display.line(f"  {'':8} {'':12} {check.remedy}")
