"""A child process that checks that a grammar is safe to compile, before the server does so.

llguidance overflows its stack on a long chain of rules, and takes minutes and gigabytes over some
regexes. Here that kills only this process. It reads `[kind, text]` as JSON, and writes
`{"lark": ...}` or `{"error": ...}`.
"""

import json
import resource
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from llmkit.frontend.constraints.translate import translate
from llmkit.util.children import limit_own_resources

CPU_SECONDS = 10
_MEMORY_BYTES = 2 * 2**30

# Otherwise an error quotes the whole grammar and the output so far.
LIMITS = LLParserLimits(verbose_errors=False)


def _check_grammar(kind: str, text: str) -> None:
    try:
        lark = translate(kind, text)
        matcher = LLMatcher(LLTokenizer("byte"), lark, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()
        if matcher.is_error():  # perhaps only for the lack of the model's special tokens
            failed, messages = LLMatcher.validate_grammar_with_warnings(lark, limits=LIMITS)
            if failed:
                raise ValueError(messages[0])
        json.dump({"lark": lark}, sys.stdout)
    except RecursionError:
        json.dump({"error": "it is nested too deeply"}, sys.stdout)
    except ValueError as error:
        json.dump({"error": str(error)}, sys.stdout)


def _stack_bytes() -> int:
    """Returns a stack size that is smaller than the C library gives the server's threads."""
    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    usual = 2 * 2**20 if limit == resource.RLIM_INFINITY else min(limit, 8 * 2**20)
    return usual // 2**16 * 3 * 2**14


if __name__ == "__main__":
    limit_own_resources(_MEMORY_BYTES, CPU_SECONDS)
    threading.stack_size(_stack_bytes())
    thread = threading.Thread(target=_check_grammar, args=json.load(sys.stdin))
    thread.start()
    thread.join()
