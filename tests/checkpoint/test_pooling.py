"""How the kind of a model and its pooling are found, and what is refused."""

import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import _CACHED_NO_EXIST, snapshot_download, try_to_load_from_cache

from llmkit.checkpoint import open_models
from llmkit.checkpoint.config_json import read_spec
from llmkit.checkpoint.download import fetch_config
from llmkit.config.engine import EngineConfig, ModelConfig
from llmkit.doctor.fit import check_fit
from llmkit.engine.launcher import WorkerLauncher
from llmkit.errors import ConfigError, ModelError, RequestError
from llmkit.frontend.local import check_task
from llmkit.protocol.openai.pooling.routes import check_route
from tests.checkpoint.fake_hub import MODEL
from tests.checkpoint.opening import opened, refusal
from tests.support.checkpoints import edit_json
from tests.support.encoders import build_embedder

CLASSIFIER = {"architectures": ["BertForSequenceClassification"]}
ONE_LABEL = CLASSIFIER | {"id2label": {"0": "LABEL_0"}}
IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    return build_embedder(folder, dense=(40,), max_seq_length=48, lower_case=True)


@pytest.fixture
def embedder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "embedder")


@pytest.fixture
def bare(embedder):
    """An encoder with none of sentence-transformers' files."""
    for name in ("modules.json", "sentence_bert_config.json"):
        (embedder / name).unlink()
    return embedder


def pooling_of(folder, **options):
    return read_spec(folder, ModelConfig(model="", **options)).pooling


def edit_modules(folder, change):
    path = folder / "modules.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def test_the_modules_decide_how_a_model_pools(embedder):
    checkpoint = opened(embedder)
    spec, pooling = checkpoint.spec, checkpoint.spec.pooling
    assert (pooling.task, pooling.method, pooling.size) == ("embed", "mean", 40)
    assert (pooling.activation, pooling.lower_case) == ("normalize", True)
    assert (spec.dtype, spec.default_length, spec.max_positions) == ("float32", 48, 64)
    assert list(checkpoint.weights) == ["model.safetensors", "2_Dense/model.safetensors"]
    edit_modules(embedder, lambda modules: modules[:2])
    (embedder / "1_Pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')
    pooling = pooling_of(embedder)
    assert (pooling.method, pooling.size, pooling.activation) == ("last", 96, "none")


def test_a_bare_encoder_has_vllms_defaults_and_its_tokenizers_length(bare):
    edit_json(bare / "tokenizer_config.json", model_max_length=50)
    pooling = pooling_of(bare, hf_overrides={"matryoshka_dimensions": [8, 16]})
    assert (pooling.method, pooling.activation, pooling.max_length) == ("cls", "normalize", 50)
    assert pooling.matryoshka_sizes == (8, 16)


@pytest.mark.parametrize(
    "fields, size, activation",
    [
        (ONE_LABEL, 1, "sigmoid"),
        (ONE_LABEL | {"sbert_ce_default_activation_function": IDENTITY}, 1, "none"),
        (ONE_LABEL | {"sentence_transformers": {"activation_fn": IDENTITY}}, 1, "none"),
        (CLASSIFIER, 2, "softmax"),
        (CLASSIFIER | {"problem_type": "multi_label_classification"}, 2, "sigmoid"),
    ],
)
def test_a_classifiers_activation_follows_its_config(bare, fields, size, activation):
    pooling = pooling_of(bare, hf_overrides=fields)
    assert (pooling.task, pooling.size, pooling.activation) == ("classify", size, activation)


def test_options_override_what_is_detected(embedder, folder):
    given = {"pooling_type": "CLS", "use_activation": False, "enable_chunked_processing": False}
    pooling = pooling_of(embedder, pooler_config=given)
    assert (pooling.method, pooling.activation) == ("cls", "none")
    assert pooling_of(folder) is None
    for options in ({"runner": "pooling"}, {"convert": "embed"}):
        assert pooling_of(folder, **options).method == "last"
    for name in ("modules.json", "1_Pooling", "2_Dense"):
        shutil.move(embedder / name, folder)
    assert pooling_of(folder).method == "mean"
    assert pooling_of(folder, runner="generate") is None


@pytest.mark.parametrize(
    "fields, task",
    [
        ({"architectures": ["LlamaModel"]}, "embed"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "classify"),
        ({"model_type": "mistral"}, None),  # another family, whose classes have other names
        ({"text_config": {"architectures": ["LlamaModel"]}}, None),
        ({"id2label": ["malformed"]}, None),
    ],
)
def test_only_a_decoders_own_class_makes_it_pool(folder, fields, task):
    pooling = pooling_of(folder, hf_overrides=fields)
    assert (pooling and pooling.task) == task


def test_a_logit_score_module_makes_a_reranker_only_on_request(folder):
    modules = [("", "Transformer"), ("1_LogitScore", "LogitScore")]
    listed = [{"path": path, "type": f"sentence_transformers.x.{kind}"} for path, kind in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_LogitScore").mkdir()
    (folder / "1_LogitScore/config.json").write_text('{"true_token_id": 9, "false_token_id": 4}')
    assert pooling_of(folder) is None
    pooling = pooling_of(folder, runner="pooling")
    assert (pooling.label_tokens, pooling.contrasts_tokens, pooling.size) == ((4, 9), True, 1)


@pytest.mark.parametrize(
    "name, fields, said",
    [
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "mode 'weightedmean'"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "mode 'mean + max'"),
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": False}, "no pooling mode"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt False"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "activation 'os.system'"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual True"),
        ("config.json", {"position_embedding_type": "relative_key"}, "'relative_key'"),
        ("config.json", {"is_decoder": True}, "is_decoder True"),
        ("config.json", {"hidden_act": "mish"}, "activation 'mish'"),
        ("config.json", {"architectures": ["MPNetModel"]}, "need a native family"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "an encoder with"),
    ],
)
def test_unsupported_settings_are_refused_by_name(embedder, name, fields, said):
    edit_json(embedder / name, **fields)
    assert said in refusal(embedder)


@pytest.mark.parametrize(
    "change, said",
    [
        (lambda modules: [*modules, {"path": "4", "type": "mine.Dense"}], "'mine.Dense'"),
        (lambda modules: [*modules[:2], modules[3], modules[2]], "Dense' in '2_Dense'"),
        (lambda modules: [modules[0], modules[1] | {"path": "../x"}], "outside the model's"),
    ],
)
def test_a_module_is_never_skipped(embedder, change, said):
    edit_modules(embedder, change)
    assert said in refusal(embedder)


def test_a_dense_modules_pickle_is_refused(embedder):
    (embedder / "2_Dense/model.safetensors").rename(embedder / "2_Dense/pytorch_model.bin")
    assert "only pickled weights (2_Dense/pytorch_model.bin)" in refusal(embedder)


@pytest.mark.parametrize(
    "options, said",
    [
        ({"hf_overrides": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ({"pooler_config": {"pooling_type": "MEAN"}}, "add --runner pooling"),
        ({"hf_overrides": {"classifier_from_token": ["n", "y"]}}, "is_original_qwen3_reranker"),
        (
            {"hf_overrides": {"classifier_from_token": ["nah"], "method": "no_post_processing"}},
            "'nah', which is no token",
        ),
    ],
)
def test_a_decoder_refuses_what_it_cannot_do(folder, options, said):
    with pytest.raises((ConfigError, ModelError), match=said):
        opened(folder, **options)


@pytest.mark.parametrize(
    "options, said",
    [
        ({"runner": "generate"}, "an encoder, which cannot generate"),
        ({"runner": "generate", "convert": "embed"}, "--convert embed pools"),
        ({"pooler_config": {"logit_mean": 1}}, "logit_mean"),
        ({"pooler_config": {"pooling_type": "STEP"}}, "'STEP'"),
        ({"pooler_config": {"pool": "CLS"}}, "unknown field `pool`"),
        ({"quantization": "int8"}, "cannot quantize an encoder"),
        ({"kv_cache_dtype": "fp8"}, "no KV cache"),
        ({"tensor_parallel_size": 2}, "An encoder has one rank"),
        ({"pipeline_parallel_size": 2}, "An encoder has one rank"),
        ({"spec_method": "ngram", "spec_tokens": 2}, "generates no tokens"),
        ({"kv_offloading_size": 1}, "KV tiers"),
        ({"long_prefill_token_threshold": 8}, "each prompt whole"),
        ({"max_model_len": 65}, "the model's 64 positions"),
    ],
)
def test_an_encoder_refuses_options_that_cannot_work(original, options, said):
    with pytest.raises(ConfigError, match=said):
        config = EngineConfig.from_options({"model": str(original)} | options)
        WorkerLauncher(config, open_models(config))


def test_the_modules_are_downloaded_with_the_model(hub, embedder):
    (embedder / "2_Dense/pytorch_model.bin").write_text("a pickle")
    hub.publish(embedder)
    assert read_spec(fetch_config(ModelConfig(model=MODEL))) == read_spec(embedder)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    assert opened(MODEL).weights == opened(embedder).weights
    assert "2_Dense/pytorch_model.bin" not in hub.downloads


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_doctor_sizes_an_encoder(original, device):
    options = {"model": str(original), "device": device}
    fit, _ = check_fit(EngineConfig.from_options(options), 2**34)
    assert (fit.fits, fit.cache_bytes, fit.max_model_len) == (True, 0, 48)
    stored = (original / "model.safetensors").stat().st_size
    assert 0.9 * stored < fit.weight_bytes < stored
    _, checks = check_fit(EngineConfig.from_options(options | {"max_num_batched_tokens": 8}), 2**34)
    assert "each prompt in one step" in checks[-1].remedy


@pytest.mark.parametrize("listed", ["[]", "{", '[{"path": "", "type": "mine.Model"}]'])
def test_a_causal_model_with_no_pooling_module_generates(hub, folder, listed):
    (folder / "modules.json").write_text(listed)
    hub.publish(folder)
    assert opened(MODEL).spec.pooling is None


def test_the_fallback_generates_despite_a_pooling_module(folder, embedder):
    shutil.copy(embedder / "modules.json", folder)
    spec = read_spec(folder, ModelConfig(model="", model_impl="transformers"))
    assert (spec.family, spec.pooling) == ("transformers", None)
    assert "need a native family" in refusal(folder, model_impl="transformers", runner="pooling")


def test_an_error_names_runner_generate_only_where_it_works(folder, embedder):
    head = {"architectures": ["LlamaForSequenceClassification"]}
    for pooling, works in (
        (pooling_of(folder, runner="pooling"), True),
        (pooling_of(folder, hf_overrides=head), False),
        (pooling_of(embedder), False),
    ):
        with pytest.raises(RequestError) as served:
            check_route(pooling, "/v1/completions")
        with pytest.raises(RequestError) as local:
            check_task(SimpleNamespace(service=SimpleNamespace(pooling=pooling)), "generate")
        assert ["--runner generate" in str(each.value) for each in (served, local)] == [works] * 2


def test_a_cache_that_may_lack_the_modules_is_refused_offline(hub, embedder):
    hub.publish(embedder)
    snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer*"])
    hub.outage = 503
    assert "start it once online, or name the pooling" in refusal(MODEL)
    assert opened(MODEL, pooler_config={"pooling_type": "MAX"}).spec.pooling.method == "max"
    for outage in (None, 503):
        hub.outage = outage
        assert opened(MODEL).spec.pooling.method == "mean"


def test_a_model_that_is_known_to_have_no_modules_opens_offline(hub, bare):
    hub.publish(bare)
    online = opened(MODEL)
    assert try_to_load_from_cache(MODEL, "modules.json") is _CACHED_NO_EXIST
    hub.outage = 503
    assert opened(MODEL) == online


def test_the_log_gives_the_pooling_and_its_source(embedder, folder, caplog):
    caplog.set_level("INFO", "llmkit")
    opened(embedder)
    opened(embedder, pooler_config={"pooling_type": "MAX"})
    opened(folder, runner="pooling")
    for said in ("mean (from modules.json)", "max (from --pooler-config)", "last (the default"):
        assert f"Pooling: {said}" in caplog.text


STATES = {"method": "forward", "method_output_name": "last_hidden_state"}


@pytest.mark.parametrize(
    "fields, said",
    [
        ({"modality_config": {"text": STATES, "message": STATES}}, "'message' in modality_config"),
        ({"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "'pooler_output'"),
        ({"config_args": {"num_hidden_layers": 1}}, "num_hidden_layers 1 in config_args"),
        ({"config_kwargs": {"is_causal": False}}, "is_causal False in config_kwargs"),
        ({"model_args": {"variant": "ema"}}, "variant 'ema' in model_args"),
        ({"tokenizer_args": {"add_eos_token": True}}, "add_eos_token True in tokenizer_args"),
        ({"processor_kwargs": {"truncation_side": "left"}}, "'left' in processor_kwargs"),
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "processing_kwargs.text"),
        ({"transformer_task": "fill-mask"}, "transformer_task 'fill-mask'"),
        ({"module_output_name": "sentence_embedding"}, "module_output_name 'sentence_embedding'"),
        ({"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path 'other'"),
    ],
)
def test_a_setting_of_the_transformer_that_changes_vectors_is_refused(embedder, fields, said):
    edit_json(embedder / "sentence_bert_config.json", **fields)
    assert said in refusal(embedder)


def test_the_transformers_lengths_apply_and_its_neutral_settings_pass(embedder):
    path, before = embedder / "sentence_bert_config.json", pooling_of(embedder)
    edit_json(
        path,
        transformer_task="feature-extraction",
        module_output_name="token_embeddings",
        modality_config={"text": STATES},
        processor_kwargs={"truncation_side": "right"},
        config_args={"trust_remote_code": True, "hidden_size": 96},
        processing_kwargs={"text": {"padding": True, "truncation": True}, "image": {"size": 3}},
    )
    assert pooling_of(embedder) == before
    edit_json(path, tokenizer_args={"model_max_length": 20})
    assert pooling_of(embedder).max_length == 20
    edit_json(path, processing_kwargs={"text": {"max_length": 12}})
    assert pooling_of(embedder).max_length == 12


def test_a_reranker_may_use_its_chat_template(bare):
    path, logits = bare / "sentence_bert_config.json", {"method_output_name": "logits"}
    path.write_text(json.dumps({"modality_config": {"text": logits, "message": logits}}))
    assert pooling_of(bare, hf_overrides=ONE_LABEL).size == 1
    edit_json(path, processing_kwargs={"chat_template": {"add_generation_prompt": True}})
    assert "add_generation_prompt True" in refusal(bare, hf_overrides=ONE_LABEL)
