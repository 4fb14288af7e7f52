from html.parser import HTMLParser

from seamkit.capabilities.llm import Message, Reply, ToolCall
from seamkit.capabilities.tools import Image, ToolResult
from seamkit.consumers.agent import Agent, Settings, read_log
from seamkit.consumers.agent.report import render_report
from tests.support.agent import FakeSandbox

MARKUP = "\"'></pre></title><script>x</script><img src=x onerror=x>{{ 7*7 }}\udce9"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


class MarkupSandbox(FakeSandbox):
    async def call(self, name, arguments):
        if not isinstance(name, str):
            return await super().call(name, arguments)
        if name == "edit":
            return ToolResult("edited")
        return ToolResult(MARKUP, True, (Image(b"", MARKUP),), MARKUP)


async def record_session(log, text):
    script = [
        {"tool": "plan", "arguments": {"steps": [{"text": text}]}},
        {"tool": "edit", "arguments": {"path": text, "old": "a\nb", "new": f"a\n{text}"}},
        Reply(
            Message("assistant", text, (), (ToolCall("1", text, text),), reasoning=text), model=text
        ),
        "Done.",
        "Done now.",
    ]
    with Agent(MarkupSandbox(script, exit_codes=[1]), log, Settings(verify=text)) as agent:
        await agent.run(text)
    return list(read_log(log))


async def test_session_text_is_escaped(log):
    page = ParsedPage(render_report(await record_session(log, MARKUP), MARKUP))
    assert "script" not in page.tags
    assert "onerror" not in page.attributes
    assert "<script>x</script><img src=x onerror=x>{{ 7*7 }}" in page.text


async def test_the_page_shows_diffs_denials_the_success_rate_and_the_verdict(log):
    text = " ".join(ParsedPage(render_report(await record_session(log, "c"))).text.split())
    for expected_text in ("Outcomeverified", "1 of 2 passed", "66%", "0 failed, 1 denied", "a-b+c"):
        assert expected_text in text


async def test_every_prefix_of_a_log_can_be_rendered(log):
    entries = await record_session(log, "c")
    for entry_count in range(len(entries)):
        assert "Outcomeunfinished" in ParsedPage(render_report(entries[:entry_count])).text
