import pytest

from jaxq import llm
from jaxq.llm import chat

MESSAGES = [{"role": "user", "content": "w5 {{ 7 }}"}, {"role": "assistant", "content": "w6"}]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% generation %}{{ message.content }}|{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ {"é": "<"} | tojson }}{% endif %}"""


def tokenizer(llama, **settings):
    llama.save()
    llama.write_json("tokenizer_config.json", settings)
    return llm.load(llama.folder).tokenizer


def test_template_from_each_place_that_transformers_writes_it(llama):
    listed = [{"name": "tools", "template": ""}, {"name": "default", "template": TEMPLATE}]
    found = [
        tokenizer(llama, bos_token="w1", chat_template=TEMPLATE),
        tokenizer(llama, bos_token={"content": "w1"}, chat_template=listed),
    ]
    (llama.folder / "chat_template.jinja").write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    found.append(tokenizer(llama, bos_token="w1", chat_template="outdated"))
    texts = {chat.render_chat(each, MESSAGES) for each in found}
    assert texts == {'w1\nw5 {{ 7 }}|w6|{"é": "<"}'}


def test_template_sees_only_plain_data(llama, tmp_path):
    found = tokenizer(llama, chat_template="w{{ 2 ** 3 }} {{ messages[0].extra | default('w7') }}")
    assert chat.encode_chat(found, [MESSAGES[0] | {"extra": None}]) == [8, 7]
    with pytest.raises(TypeError, match=r"holds a \w+Path"):
        chat.encode_chat(found, [MESSAGES[0] | {"extra": tmp_path}])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("\n", "no chat template"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for", "template failed"),
        ("{% set text = 'a' * 100000000000 %}", "made over"),
        ("{{ 9 ** (9 ** 9) }}", "template failed"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran"),
    ],
)
def test_bad_template_is_an_error(llama, monkeypatch, template, message):
    monkeypatch.setattr(chat, "_MOST_SECONDS", 0.1 if message == "ran" else 100)
    with pytest.raises(ValueError, match=message):
        chat.render_chat(tokenizer(llama, chat_template=template), MESSAGES)
