"""A tokenizer does not truncate an extended model's inputs at the original length."""

import peft
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import hf_rope_ext
from tests import tiny
from tests.training.runs import create_trainer

YARN_4, TEXT = tiny.BARE_YARN | {"factor": 4}, "a" * 200


def save_tokenizer(directory, limit=tiny.NATIVE):
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = limit
    tokenizer.save_pretrained(directory)
    return str(directory)


def count_prompt_tokens(generator, **options):
    (output,) = generator(TEXT, max_new_tokens=1, return_tensors=True, **(options or {"truncation": True}))
    return len(output["generated_token_ids"]) - 1


def load_limit(directory):
    return AutoTokenizer.from_pretrained(directory).model_max_length


@pytest.mark.parametrize("rope", [YARN_4, {"rope_type": "self_extend"}, {"rope_type": "dual_chunk"}], ids=tiny.name_of)
def test_pipeline_does_not_truncate_extended_model(source, rope):
    generator = pipeline("text-generation", save_tokenizer(source), model_kwargs={"rope_scaling": rope}, device="cpu")
    assert generator.tokenizer.model_max_length == generator.model.config.max_position_embeddings
    assert count_prompt_tokens(generator) == count_prompt_tokens(generator, handle_long_generation="hole") == len(TEXT)


def test_pipeline_limit_follows_its_model_until_assigned(source):
    tokenizer = AutoTokenizer.from_pretrained(save_tokenizer(source))
    upstream, extended = (pipeline("text-generation", str(source), tokenizer=tokenizer, device="cpu") for _ in range(2))
    for factor in 2, 3:
        hf_rope_ext.apply(extended.model, YARN_4 | {"factor": factor})
        assert [count_prompt_tokens(each) for each in (extended, upstream)] == [factor * tiny.NATIVE, tiny.NATIVE]
    tokenizer.model_max_length = 100
    assert count_prompt_tokens(extended) == 100


@pytest.mark.parametrize("is_adapter", [True, False], ids=["adapter", "checkpoint"])
@pytest.mark.parametrize(
    ("saved_limit", "options", "expected"),
    [(64, {}, 256), (128, {}, 256), (32, {}, 32), (1000, {}, 1000), (64, {"model_max_length": 100}, 100)],
)
def test_tokenizer_saved_with_model_follows_it(source, tmp_path, is_adapter, saved_limit, options, expected):
    tokenizer = AutoTokenizer.from_pretrained(save_tokenizer(source, saved_limit), **options)
    model, limit = AutoModelForCausalLM.from_pretrained(source, rope_scaling=YARN_4), tokenizer.model_max_length
    model = peft.get_peft_model(model, peft.LoraConfig()) if is_adapter else model
    for name, objects in {"model_first": (model, tokenizer), "tokenizer_first": (tokenizer, model)}.items():
        for each in objects:
            each.save_pretrained(tmp_path / name)
        assert load_limit(tmp_path / name) == expected
    assert tokenizer.model_max_length == limit


@pytest.mark.parametrize(("rope", "expected"), [({"rope_type": "self_extend"}, 1024), (tiny.JORDAN, 64), (None, 64)])
def test_trainer_saves_tokenizer_with_limit_of_model(source, tmp_path, rope, expected):
    trainer = create_trainer(peft.get_peft_model(tiny.load("llama", rope), peft.LoraConfig()), tmp_path / "adapter")
    trainer.processing_class = AutoTokenizer.from_pretrained(save_tokenizer(source))
    trainer.save_model()
    assert load_limit(tmp_path / "adapter") == expected


def test_upstream_model_resets_limit_of_replaced_model(tmp_path):
    tiny.load("llama", YARN_4).save_pretrained(tmp_path)
    assert load_limit(save_tokenizer(tmp_path)) == 4 * tiny.NATIVE
    tiny.load("llama").save_pretrained(tmp_path)
    assert load_limit(tmp_path) == tiny.NATIVE
