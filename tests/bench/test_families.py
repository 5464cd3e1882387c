import pytest
import torch

from fastformer.bench import families, runner

pytest.importorskip("transformers")

CPU = torch.device("cpu")
SENTENCES = (9, 3, 5, 4) * 8


@pytest.mark.parametrize("case", families.CASES)
def test_depth_and_vocabulary_are_cut_alike(case):
    workload = families.FamilyStep.of(case, torch.float32, SENTENCES)
    if reason := workload.obstacle():
        pytest.skip(reason)
    with torch.device("meta"):
        config = families._stock.__wrapped__(case).config
    family = families._family(case)
    depths = {n for name, n in config.to_dict().items() if name.endswith(("r_layers", "n_layers"))}
    assert depths | {config.num_hidden_layers} == {family.layers}
    assert getattr(config, "vocab_size", 0) == family.vocabulary * family.layers // family.of
    assert f"{family.layers}of{family.of}" in workload.name


def test_a_family_is_checked_packed_and_timed(monkeypatch):
    narrow = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2}
    monkeypatch.setitem(
        families.TEXT, "narrow", families.Family("t5", "Seq2SeqLM", 1, 2, 99, narrow)
    )
    result = runner.benchmark(families.FamilyStep.of("narrow", torch.float32, SENTENCES), CPU, 0)
    assert result.status == "passed"
    assert set(result.measurements) == {"fastformer", "stock", "stock-sorted"}
    assert "3 of 3 attention calls are packed" in result.remark


def test_a_full_step_has_no_padding_and_runs_whole_layers(monkeypatch):
    pytest.importorskip("peft")
    narrow = families.Family("qwen3", "CausalLM", 1, 2, 99, families._sizes(16, 32, 16, head_dim=2))
    monkeypatch.setitem(families.WHOLE, "narrow-whole", narrow)
    workload = families.FullStep("narrow-whole+lora", torch.float32, 2, sentences=(6,))
    result = runner.benchmark(workload, CPU, 0)
    assert result.status == "passed"
    assert workload.name.endswith("2x6-1of2-layers")
    assert "6.0 real tokens a row, padded to 6.0" in result.remark
    assert "× rotary" in result.remark
