"""Runs `llmkit serve --dry-run` in this process."""

import json
from unittest import mock

from llmkit.cli import logs, main


def serve_status(*flags):
    # The server's own set-up of logging would replace this process's stderr.
    with mock.patch("llmkit.cli.serve.configure_logging"):
        try:
            return main(["serve", "no/such-model", "--dry-run", *map(str, flags)])
        finally:
            logs.log_once_configured([])


def dry_run(capsys, *flags):
    """Return the printed settings."""
    status = serve_status(*flags)
    printed = capsys.readouterr()
    assert status == 0, printed.err
    return json.loads(printed.out)
