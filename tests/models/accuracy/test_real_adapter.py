"""An adapter that PEFT has trained on published weights."""

import numpy as np
import pytest

from llmkit.engine.request import TokenParams
from tests.models.accuracy.reference import transformers_logprobs
from tests.support.adapters import MADE_UP_FACT, open_adapter, train_adapter
from tests.support.rig import Rig

OTHER_TEXT = "Water boils at a lower temperature on a mountain, because the air there is thinner."


@pytest.mark.full
def test_it_has_the_logprobs_of_peft_and_says_what_it_was_taught(real_model, tmp_path):
    from transformers import AutoTokenizer

    prompts = AutoTokenizer.from_pretrained(real_model)([MADE_UP_FACT, OTHER_TEXT]).input_ids
    wanted, fact = transformers_logprobs(train_adapter(tmp_path, real_model), prompts), prompts[0]
    scoring, going_on = TokenParams(max_tokens=0, prompt_logprobs=0), TokenParams(max_tokens=10)
    for dtype, tolerance in (("float32", 1e-3), ("bfloat16", 0.1)):
        adapter = open_adapter(tmp_path, real_model, dtype=dtype)
        with Rig(real_model, enable_lora=True, dtype=dtype, spare_workers=False) as rig:
            *scored, taught, untaught = rig.run(
                [(prompt, scoring, adapter) for prompt in prompts]
                + [(fact[:5], going_on, adapter), (fact[:5], going_on)]
            )
        got = np.array([entry.logprob for content in scored for entry in content[0][2]])
        print(f"{dtype}: logprobs differ from PEFT's by up to {abs(got - wanted).max():.1e}")
        np.testing.assert_allclose(got, wanted, atol=tolerance, rtol=0)
        assert [output[0] for output in taught] == fact[5:15] != [output[0] for output in untaught]
