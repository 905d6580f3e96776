import os
import shlex

import pytest

from llmkit.util.redaction import Redactor

SECRET = "s3cr3t-value"


@pytest.mark.parametrize(
    "command",
    [
        "serve --api-key {0}",
        "serve --api_key={0}",
        "serve --api-key first {0} --port 1",
        "HF_TOKEN={0} serve",
        "docker run -e HUGGING_FACE_HUB_TOKEN={0} image",
        "docker run --env=AWS_SECRET_ACCESS_KEY={0} image",
        "sh -c 'exec serve --hf-token {0}'",
        "sh -c 'HF_TOKEN={0} serve'",
        "sh -c 'MODE=fast serve --hf-token {0}'",
        "serve --remote redis://user:{0}@cache:6379",
        "serve --kv-remote-url redis://:{0}@cache",
        "serve --kv-remote-url=rediss://:{0}@cache:6379/0",
        "serve --kv-remote-url redis://:{0}@one,redis://:other@two",
        "serve --kv-remote-url 'redis://cache?db=1&password={0}'",
        """serve --kv-transfer-config '{{"extra":{{"lmcache.remote_url":"redis://:{0}@c"}}}}'""",
        """serve --kv-transfer-config='{{"rank": -1, "tiers": [{{"secretKey": "{0}"}}]}}'""",
        "serve --kv-transfer-config.extra.remote_url redis://:{0}@cache",
        "PGPASSWORD={0} serve",
        "serve --weights 'https://store/w?token={0}&x=1'",
        """serve --config '{{"store": {{"password": "{0}"}}}}'""",
        "serve --config.store.password {0}",
        "curl -H 'Authorization: Bearer {0}' url",
    ],
)
def test_a_secret_is_redacted_in_the_command_and_in_later_text(command):
    redactor = Redactor()
    shown = shlex.join(redactor.command(shlex.split(command.format(SECRET))))
    assert SECRET not in shown and "REDACTED" in shown
    assert redactor.text(f"args: ['{SECRET}']") == "args: ['REDACTED']"


def test_flags_that_only_sound_secret_stay():
    command = (
        "serve M --max-num-batched-tokens 512 --tokenizer T --ssl-keyfile k.pem --api-key-file f"
    )
    assert Redactor().command(command.split()) == command.split()


@pytest.mark.parametrize("password", ["pw", "r", "a@b", "a/b+c==", "/a", "a:b", "a%2Fb", 'a"b'])
@pytest.mark.parametrize("user", ["", "me"])
def test_any_url_password_is_redacted_in_commands_options_and_text(user, password):
    url, hidden = (f"redis://{user}:{each}@cache:6379/0" for each in (password, "REDACTED"))
    assert Redactor().command(["--kv-remote-url", url]) == ["--kv-remote-url", hidden]
    config = {"kv_transfer_config": {"extra": {"remote_url": url}}}
    assert Redactor().options(config) == {"kv_transfer_config": {"extra": {"remote_url": hidden}}}
    assert Redactor().text(f"No answer from {url}.") == f"No answer from {hidden}."


def test_text_without_a_login_stays():
    text = '{"url":"http://host:8000","to":"a@b"} http://host:80/a@b hf://org/m@main hf_overrides'
    assert Redactor().text(text) == text


def test_a_short_secret_does_not_ruin_a_log():
    redactor = Redactor()
    redactor.command(["serve", "--api-key", "1"])
    assert redactor.text("step 1, api_key=['1']") == "step 1, api_key=['REDACTED']"


def test_secrets_in_the_environment_are_hidden_too(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", SECRET)
    redactor = Redactor()
    redactor.learn_environment(os.environ)
    assert redactor.text(f"key {SECRET}") == "key REDACTED"
