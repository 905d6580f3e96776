"""`make gpu-check`: tests and times llmkit on a GPU machine that has no network.

The process that runs the stages imports only the standard library, so it can report a missing
package or a broken driver. Everything else runs in child processes.
"""

from pathlib import Path

ROOT = Path(__file__).parents[2]
