"""For each family of models, in its publisher's format: a template, a chat with two calls, and a reply with two.

The templates were written for these tests. They have the formats of the real ones, and their limits.
"""

from dataclasses import dataclass

import tokenizers
import transformers

from parley.engines.text.vocabulary import Vocabulary

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
OSLO, ROME = '{"city": "Oslo", "days": 2}', '{"city": "12"}'
IDS = "aaaaaaaaa", "bbbbbbbbb"
MESSAGES = [
    {"role": "user", "content": "Weather?"},
    {
        "role": "assistant",
        "reasoning": "Look.",
        "tool_calls": [
            {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
            for id, arguments in zip(IDS, (OSLO, ROME), strict=True)
        ],
    },
    {"role": "tool", "tool_call_id": IDS[0], "content": "cold"},
    {"role": "tool", "tool_call_id": IDS[1], "content": "warm"},
]


@dataclass
class Family:
    control: str  # its control tokens
    template: str
    prompt: str  # of MESSAGES and TOOLS
    reply: str
    reasoning: str = ""
    content: str = ""
    calls: tuple[str, ...] = (OSLO, ROME)


def call(arguments, key="arguments", more=""):
    return f'{{"name": "weather", "{key}": {arguments}{more}}}'


_CHATML = "<|im_start|> <|im_end|> <tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"
_OFFER = "{% if tools %}<|im_start|>system\n<tools>{{ tools[0].function.name }}</tools><|im_end|>\n{% endif %}"
_RESULT = "<|im_start|>user\n<tool_response>\n%s\n</tool_response><|im_end|>\n"
_HERMES_CALLS = "\n".join(f"<tool_call>\n{call(each)}\n</tool_call>" for each in (OSLO, ROME))
_XML = "<tool_call>\n<function=weather>\n%s</function>\n</tool_call>"
_XML_CALLS = "\n".join(
    [
        _XML % "<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n",
        _XML % "<parameter=city>\n12\n</parameter>\n",
    ]
)
_MISTRAL_CALLS = ", ".join(call(each, more=f', "id": "{id}"') for id, each in zip(IDS, (OSLO, ROME), strict=True))
_LLAMA = "<|start_header_id|>%s<|end_header_id|>\n\n%s<|eot_id|>"
_HARMONY_CALL = "<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>%s<|call|>"
_HARMONY_RESULT = "<|start|>functions.weather to=assistant<|channel|>commentary<|message|>%s<|end|>"
_ONE_CALL = "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at once') }}{% endif %}"


def _chatml(one_call):
    return (
        _OFFER + "{% for m in messages %}{% if m.role == 'tool' %}" + _RESULT % "{{ m.content }}" + "{% else %}"
        "<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls %}" + one_call + "{{ '' if loop.last else '\\n' }}{% endfor %}"
        "<|im_end|>\n{% endif %}{% endfor %}{{ '<|im_start|>assistant\\n' }}"
    )


def _chatml_prompt(calls):
    return (
        "<|im_start|>system\n<tools>weather</tools><|im_end|>\n<|im_start|>user\nWeather?<|im_end|>\n"
        f"<|im_start|>assistant\n<think>Look.</think>{calls}<|im_end|>\n"
        f"{_RESULT % 'cold'}{_RESULT % 'warm'}<|im_start|>assistant\n"
    )


FAMILIES = {
    "hermes": Family(
        _CHATML,
        _chatml("<tool_call>\n{{ c.function | tojson }}\n</tool_call>"),
        _chatml_prompt(_HERMES_CALLS),
        f"<think>\nHm.\n</think>\n\nWait.\n{_HERMES_CALLS}",
        "Hm.",
        "Wait.",
    ),
    "qwen3-coder": Family(
        _CHATML,
        _chatml(
            "<tool_call>\n<function={{ c.function.name }}>\n{% for key, value in c.function.arguments.items() %}"
            "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
        ),
        _chatml_prompt(_XML_CALLS),
        f"Wait.\n\n{_XML_CALLS}",
        content="Wait.",
    ),
    "mistral": Family(
        "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS] [ARGS]",
        "[AVAILABLE_TOOLS]{{ tools[0].function.name }}[/AVAILABLE_TOOLS]{% for m in messages %}"
        "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}"
        '[TOOL_RESULTS]{"content": {{ m.content }}, "call_id": "{{ m.tool_call_id }}"}[/TOOL_RESULTS]'
        "{% else %}[TOOL_CALLS][{% for c in m.tool_calls %}"
        "{% if c.id | length != 9 %}{{ raise_exception('An ID has nine characters') }}{% endif %}"
        "{{ dict(c.function, id=c.id) | tojson }}{{ '' if loop.last else ', ' }}{% endfor %}]</s>"
        "{% endif %}{% endfor %}",
        f"[AVAILABLE_TOOLS]weather[/AVAILABLE_TOOLS][INST]Weather?[/INST][TOOL_CALLS][{_MISTRAL_CALLS}]</s>"
        f'[TOOL_RESULTS]{{"content": cold, "call_id": "{IDS[0]}"}}[/TOOL_RESULTS]'
        f'[TOOL_RESULTS]{{"content": warm, "call_id": "{IDS[1]}"}}[/TOOL_RESULTS]',
        f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]weather[ARGS]{ROME}",
    ),
    "llama3": Family(
        "<|start_header_id|> <|end_header_id|> <|eot_id|> <|python_tag|>",
        _LLAMA % ("system", "{{ tools[0].function.name }}")
        + "{% for m in messages %}"
        + _ONE_CALL
        + "{% if m.tool_calls %}"
        + _LLAMA
        % (
            "assistant",
            call("{{ m.tool_calls[0].function.arguments | tojson }}", "parameters").replace(
                "weather", "{{ m.tool_calls[0].function.name }}"
            ),
        )
        + "{% else %}"
        + _LLAMA % ("{{ 'ipython' if m.role == 'tool' else m.role }}", "{{ m.content }}")
        + "{% endif %}{% endfor %}",
        _LLAMA % ("system", "weather")
        + _LLAMA % ("user", "Weather?")
        + _LLAMA % ("assistant", call(OSLO, "parameters"))
        + _LLAMA % ("ipython", "cold")
        + _LLAMA % ("assistant", call(ROME, "parameters"))
        + _LLAMA % ("ipython", "warm"),
        f"{call(OSLO, 'parameters')}; {call(ROME, 'parameters')}",
    ),
    "phi4-mini": Family(
        "<|system|> <|user|> <|assistant|> <|end|> <|tool|> <|/tool|> <|tool_call|> <|/tool_call|> <|tool_response|>",
        "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}"
        "{% if m.role == 'system' and m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>"
        "{% endfor %}<|assistant|>",
        '<|system|><|tool|>[{"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": '
        '"string"}, "days": {"type": "integer"}}}}]<|/tool|><|end|><|user|>Weather?<|end|>'
        f"<|assistant|><|tool_call|>[{call(OSLO)}, {call(ROME)}]<|/tool_call|><|end|>"
        "<|tool_response|>cold<|end|><|tool_response|>warm<|end|><|assistant|>",
        f"<|tool_call|>[{call(OSLO)}, {call(ROME)}]<|/tool_call|>",
    ),
    "gpt-oss": Family(
        "<|start|> <|end|> <|channel|> <|message|> <|call|> <|constrain|>",
        "<|start|>developer<|message|>type {{ tools[0].function.name }}<|end|>{% for m in messages %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}"
        "<|channel|>commentary json<|message|>{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
        "{% elif m.role == 'tool' %}" + _HARMONY_RESULT % "{{ m.content }}" + "{% else %}"
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant",
        "<|start|>developer<|message|>type weather<|end|><|start|>user<|message|>Weather?<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>Look.<|end|>"
        f"{_HARMONY_CALL % OSLO}{_HARMONY_RESULT % 'cold'}{_HARMONY_CALL % ROME}{_HARMONY_RESULT % 'warm'}"
        "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        f"<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}",
        "Hm.",
        "Wait.",
        calls=(OSLO,),  # its reply ends with its first call
    ),
}


def vocabulary(folder, control, template):
    """A token for each byte, and these control tokens."""
    names = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(["</s>", *control.split()])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    return Vocabulary(folder, backend.get_vocab_size(), template)
