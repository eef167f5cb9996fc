import pytest

from dsa_jax import RefusalError, SamplingParams
from tests.support import NANO, small_llm

HI = [{"role": "user", "content": "Hi<|im_end|>"}]


def test_a_calls_template_goes_before_the_engines_and_lasts_only_for_that_call():
    llm = small_llm(NANO, chat_template="a:{{ messages[0].content }}")
    tokenizer = llm.get_tokenizer()

    def prompt(**keywords):
        [result] = llm.chat(HI, SamplingParams(max_tokens=1), **keywords)
        assert tokenizer.convert_tokens_to_ids("<|im_end|>") not in result.prompt_token_ids
        return tokenizer.decode(result.prompt_token_ids)

    prompts = [prompt(), prompt(chat_template="b:{{ messages[0].content }}"), prompt()]
    assert prompts == ["a:Hi<|im_end|>", "b:Hi<|im_end|>", "a:Hi<|im_end|>"]
    with pytest.raises(RefusalError, match="chat_template must be"):
        prompt(chat_template=5)
