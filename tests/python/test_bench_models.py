"""The products that the benchmark finds in a model."""

import json
import sys

import pytest
import torch

from hotgemm._bench import meta_model, models, workloads
from hotgemm._bench.experts_case import ExpertsCase

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}


def gather(*sources, dtypes=(), layouts=(), **rest):
    return workloads.gather([str(source) for source in sources], [1], dtypes, layouts, **rest)


def settings(family, **changes):
    return pytest.importorskip("transformers").AutoConfig.for_model(family, **changes).to_dict()


@pytest.fixture
def mixtral(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL))
    return tmp_path


def test_the_default_is_llama():
    assert [(case.n, case.k) for case in gather()[0]] == LLAMA_SHAPES


@pytest.mark.parametrize("kind", [{}, {"model_type": "llama"}], ids=["guessed", "built"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_config_as_editors_save_it(tmp_path, encoding, kind):
    if kind:
        pytest.importorskip("transformers")
    config = LLAMA | kind | {"hidden_size": "4096", "intermediate_size": 14336.0, "_name_or_path": "caf\u00e9"}
    text = json.dumps(config, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert gather(tmp_path) == gather(tmp_path / "config.json") == gather()


@pytest.mark.parametrize("find", [models.products, meta_model.products], ids=["guessed", "built"])
@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "gemma2", "phi3", "phi", "gpt_neox", "gpt2", "opt", "falcon", "arcee", "bitnet"]
)
def test_a_dense_layer_has_as_many_weights_as_in_transformers(family, find):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=1)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    expected = sum(weight.numel() for name, weight in model.named_parameters() if ".0." in name and weight.dim() == 2)
    linear, experts, notes = find(config.to_dict())
    assert (sum(n * k for _, (n, k) in linear), experts, notes) == (expected, [], [])


@pytest.mark.parametrize(
    ("family", "names", "experts"),
    [
        ("qwen3_moe", "qkv,o,router", (128, 8, 2048, 768, True)),
        ("gpt_oss", "qkv,o,router", (128, 4, 2880, 2880, True)),
        ("llama4", "qkv,o,router,shared gate_up,shared down", (16, 1, 5120, 8192, True)),
        ("deepseek_v3", "qkv_a,q_b,kv_b,o,gate_up,down,router,shared gate_up,shared down", (256, 8, 7168, 2048, True)),
        ("nemotron_h", "in_proj,out_proj,router,shared up,shared down,qkv,o,up,down", (8, 2, 4096, 7688, False)),
    ],
)
def test_a_mixture_has_its_experts_and_only_the_mlps_that_it_builds(family, names, experts):
    built, guessed = meta_model.products(settings(family)), models.products(settings(family))
    assert ([name for name, _ in built.linear], built.experts, built.notes) == (names.split(","), [experts], [])
    assert guessed.experts == built.experts
    assert set(guessed.linear) <= set(built.linear)


def test_projections_with_like_names_are_all_kept():
    names = {name for name, _ in meta_model.products(settings("qwen3_next")).linear}
    assert names >= {"in_proj_qkvz", "in_proj_ba", "qkv"}


def test_experts_in_an_unknown_layout_are_left_out_by_name():
    assert "JetMoeParallelExperts" in meta_model.products(settings("jetmoe")).notes[0]


def test_without_transformers_the_shapes_are_guessed_with_a_note(mixtral, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    (qkv, o, experts), (note,) = gather(mixtral)
    assert [(qkv.n, qkv.k), (o.n, o.k), experts] == [*LLAMA_SHAPES[:2], ExpertsCase(1, 8, 2, 4096, 14336)]
    assert "guessed" in note


def test_a_models_experts_take_routings_but_no_layout_and_no_fp32(mixtral):
    cases, notes = gather(mixtral, dtypes=["bf16", "tf32"], layouts=["nt", "nn"], routings=["uniform", "skewed"])
    found = [(case.dtype, case.routing) for case in cases if isinstance(case, ExpertsCase)]
    assert found == [("bf16", "uniform"), ("bf16", "skewed")]
    assert notes[-1] == "Left out the experts in tf32: they take fp16 or bf16."


class TestHub:
    @pytest.fixture
    def asked(self, mixtral, monkeypatch):
        def download(name, file):
            asked.append(name)
            if name != "some/model-1.5":
                raise OSError("Repository Not Found")
            return str(mixtral / file)

        asked = []
        monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", download)
        return asked

    @pytest.mark.parametrize("typed", ["some/model-1.5", " some/model-1.5/", "https://huggingface.co/some/model-1.5"])
    def test_a_name_gives_what_its_config_gives(self, typed, mixtral, asked):
        assert gather(typed) == gather(mixtral)
        assert asked == ["some/model-1.5"]

    def test_an_unknown_name(self, asked):
        with pytest.raises(ValueError, match=r"some/other is neither a shape .* hub: Repository Not Found"):
            gather("some/other")

    @pytest.mark.parametrize("typed", ["./some/model", "/some/model", "a/b/c", "some/config.json", "model.safetensors"])
    def test_a_missing_path_is_not_sent_to_the_hub(self, typed, asked):
        with pytest.raises(ValueError, match=r"nor an existing file or folder$"):
            gather(typed)
        assert not asked


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1: not valid JSON"),
        ('{\n"hidden_size": 1\n"a": 2}', "line 3: not valid JSON"),
        ("[]", "expected a JSON object"),
        ("{}", 'no "hidden_size"'),
        (json.dumps(LLAMA | {"intermediate_size": -1}), "intermediate_size: expected a positive"),
        (json.dumps(MIXTRAL | {"intermediate_size": -1}), "intermediate_size: expected a positive"),
        (json.dumps(MIXTRAL | {"num_experts_per_tok": 9}), "cannot choose 9 of 8 experts"),
    ],
)
def test_a_wrong_config(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=f"config.json.*{cause}"):
        gather(tmp_path)
