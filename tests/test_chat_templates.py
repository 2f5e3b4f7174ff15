"""Chat templates with the habits of Mistral's, Llama 3.2's and Qwen3's, on a tiny network."""

import dataclasses

import numpy as np
import pytest

import lmtheory as lt

from . import networks
from .networks import eager, near, taken

pytestmark = [*networks.needs_torch, pytest.mark.filterwarnings("ignore::UserWarning")]

SYSTEM_LAST = (
    "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}"
    "{% for m in turns %}{% if m.role == 'user' %}[I]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}"
    "{% endif %}{{ m.content }}<u>{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
DATED = (
    "{{ date_string if date_string is defined else strftime_now('%d %b %Y') }}" + networks.CHATML
)
THINKING = (
    "{% for m in messages %}<u>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}(think){% endif %}{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<u>assistant\n{% endif %}"
)
SPEC = lt.pretrained.Spec(
    {"x": "Go.", "y": "Stop."},
    [{"input": "walk", "output": "a"}, {"input": "b c", "output": "b"}],
    "ing",
    answers=["c"],
    chat=True,
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return networks.model(folder, family="bytes"), eager(folder)


@pytest.fixture
def under(tiny):
    def under(template):
        tiny[0].tokenizer.chat_template = template
        return tiny[0]

    return under


@pytest.fixture
def last_turn(tiny):
    """The log-probability of a text's last two tokens: a reply, and the end of its turn."""
    model, laws = tiny
    return lambda text: taken(laws, model.tokenizer(text)["input_ids"])[-2:].sum()


def outputs(model, scoring, spec=SPEC):
    return lt.pretrained.contributions(spec, model, scoring=scoring).outputs


def test_a_leading_space_in_a_reply_changes_nothing(under):
    model = under(networks.CHATML)
    spec = dataclasses.replace(SPEC, answers=["c", " c", "    c"])
    for bare, spaced, indented in lt.pretrained.read(spec, model).answers:
        assert bare == spaced != indented
    shown = [x | {"output": " " + x["output"]} for x in SPEC.demonstrations]
    spaced = dataclasses.replace(SPEC, demonstrations=shown)
    near(outputs(model, "whole", spaced), outputs(model, "whole"))


def test_the_header_comes_first_where_the_template_would_put_it_last(under, last_turn):
    model, turns = under(SYSTEM_LAST), ["walk<u>a</s>", "walk<u>a</s>[I]b c<u>b</s>"]
    expected = [[last_turn(f"[I]{h}\n\n{x}") for h in SPEC.tasks.values()] for x in turns]
    near(outputs(model, "whole"), expected)
    assert abs(lt.pretrained.read(SPEC, model, scoring="whole").posterior.probs[1, 0] - 0.5) > 0.05


def test_a_header_is_kept_even_if_a_turn_repeats_it(under, last_turn):
    model = under(networks.CHATML.replace("in messages", "in messages if m.role != 'system'"))
    spec = dataclasses.replace(SPEC, tasks={"x": "walk"})
    expected = last_turn("<u>user\nwalk\n\nwalk</s>\n<u>assistant\na</s>")
    near(outputs(model, "separate", spec)[0], [expected])


def test_the_date_is_pinned(under):
    dated = outputs(under(DATED), "whole")
    near(dated, outputs(under("26 Jul 2024" + networks.CHATML), "whole"))


def test_a_spec_passes_options_to_the_template(under, tmp_path):
    (tmp_path / "spec.toml").write_text(
        'query = "q"\nchat = true\ndemonstrations = [{ input = "a", output = "b" }]\n'
        'chat_options = { date_string = "1 May 1999" }\n[tasks]\nx = "Go."'
    )
    spec = lt.pretrained.Spec.load(tmp_path / "spec.toml")
    plain = dataclasses.replace(spec, chat_options={})
    found = outputs(under(DATED), "whole", spec)
    near(found, outputs(under("1 May 1999" + networks.CHATML), "whole", plain))
    for options, message in [
        ({"date_strng": "x"}, "no option 'date_strng'. The nearest known name is 'date_string'"),
        ({"messages": []}, "no option 'messages'"),
    ]:
        with pytest.raises(ValueError, match=message):
            outputs(under(DATED), "whole", dataclasses.replace(spec, chat_options=options))
    with pytest.raises(ValueError, match="need chat to be true"):
        dataclasses.replace(spec, chat=False)


def test_every_reply_is_scored_after_its_thinking_block(under, last_turn):
    model = under(THINKING)
    first = "<u>system\n{}</s><u>user\nwalk</s><u>assistant\n"
    texts = [first + "(think)a</s>", first + "a</s><u>user\nb c</s><u>assistant\n(think)b</s>"]
    expected = np.array([[last_turn(x.format(h)) for h in SPEC.tasks.values()] for x in texts])
    near(outputs(model, "whole"), expected)
    near(outputs(model, "separate")[0], expected[0])


def test_an_ordinary_template_takes_one_pass_for_all_the_turns(under):
    model, passes = under(networks.CHATML), []
    with model.network.register_forward_hook(lambda *_: passes.append(1)):
        outputs(model, "whole")
    assert len(passes) == 2 * len(SPEC.tasks)  # The header, and then the rest.
