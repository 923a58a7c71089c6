"""A logits processor for vLLM that kills the engine core when a marked request reaches its third token."""

import os

from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

MARK = 257


class Poison(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, _parameters):
        def process(prompt, generated, logits):
            if prompt[0] == MARK and len(prompt) + len(generated) >= 3:
                os._exit(1)
            return logits

        return process
