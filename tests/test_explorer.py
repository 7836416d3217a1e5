"""hrope-explore: its numbers, what it refuses, and the page in a browser."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
from urllib.parse import urlsplit
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import hrope
from benchmarks.browser import CHROMIUM, open_page, settle
from helpers import ROOT, wait_for
from hrope.explorer.views import Explorer, Query
from hrope.model.transformer import Block

TEXT = "Bane <img src=x onerror=alert(1)> tiso. Nene baba ra.\n\nMelso tiba. Rane é so.\n\nBaba nene."


@pytest.fixture
def runs(sharp):
    return [hrope.load_run(sharp(f"model={model}")) for model in ("hierarchical", "random_axial", "rope")]


@pytest.fixture
def url(cli, runs, tmp_path):
    damaged = shutil.copytree(runs[0].folder, tmp_path / "z<b>damaged")
    (damaged / "last.safetensors").write_bytes(b"broken")
    command = cli("explore", tmp_path, "port=0")
    yield printed_url(command)
    os.kill(command.pid, signal.SIGINT)
    assert "Left out" in command.succeeded() and "Traceback" not in command.output


def printed_url(command):
    wait_for(lambda: "Ctrl-C" in command.output or not command.process.is_alive())
    return urlsplit(re.search(r"http://\S+", command.output)[0])


def ask(url, path, body=None, **headers):
    connection = http.client.HTTPConnection(url.netloc, timeout=60)
    connection.request("POST" if body else "GET", f"{path}?{url.query}", body and json.dumps(body), headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def close(found, expected):
    np.testing.assert_allclose(found, expected.detach(), atol=2e-5)


@pytest.mark.parametrize("head", [None, (1, 0)])
def test_the_pages_numbers_equal_those_of_the_python_calls(runs, monkeypatch, head):
    tokens, coords = runs[0].encode(TEXT)
    at, last = int((coords[:, 0] == 0).sum()), len(tokens) - 1
    edited, explorer = runs[0].merge(runs[0].split(coords, 3), at), Explorer(runs, {})
    query = Query(source={"run": 0, "text": TEXT}, control=1, edits=(3, at), head=head, token=last)
    view = explorer.view(query)
    with monkeypatch.context() as patch:
        patch.setattr(Block, "project", None)  # pointing runs no model
        rows = explorer.point(query)["models"]
    assert "".join(view["tokens"]) == TEXT and view["labels"] == edited[:, 0].tolist()

    def chosen(values):
        return values.mean(dim=(0, 1)) if head is None else values[head]

    for run, shown, row in zip(runs[:2], view["models"], rows, strict=True):
        before, after = (run.attention(tokens, c) for c in (coords, edited))
        close(row["attention"], chosen(after)[last])
        close(row["change"], (chosen(after) / chosen(before))[last].log())
        for axis, part in run.scores(tokens, edited).items():
            close(row["parts"][axis], chosen(part)[last])
        logits = (run.model(tokens[None], c[None])[0, :-1] for c in (coords, edited))
        old, new = (torch.nn.functional.cross_entropy(each, tokens[1:], reduction="none") for each in logits)
        close(shown["losses"], new)
        close(shown["lossChange"], new - old)
        member = torch.nn.functional.one_hot(coords[:, 0]).float()
        close(shown["map"], member.T @ chosen(after) @ member / member.sum(dim=0)[:, None])
        close(shown["mapChange"], member.T @ chosen(after - before) @ member / member.sum(dim=0)[:, None])
        change = (chosen(after) / chosen(before)).log()
        close(shown["effect"], change[at : int((coords[:, 0] < 2).sum()), 3:at].mean())
        assert abs(shown["effect"]) > 1e-4
    flat = explorer.view(query.model_copy(update={"control": 2}))["models"][1]
    assert flat["effect"] is None and len(flat["map"]) == 3


@pytest.mark.parametrize(
    ("text", "paragraphs"),
    [
        ("def bane(tiso):\n    if tiso:\n        return 1\n    return 2\n\ndef nene():\n    return bane(3)", 2),
        ("int bane(int x) {\n  // so\n  return x;\n}\n\nint ra() {\n  return 1;\n}", 2),
        ("Bane tiso nene\nbaba ra melso\ntiba rane.", 1),
        ("Bane tiso nene\nbaba ra.\n\nMelso tiba\nrane so.", 2),
        ("Bane tiso. Nene.\nBaba ra.\nMelso tiba.", 3),
    ],
)
def test_a_pasted_text_is_read_in_its_own_layout(trained, text, paragraphs):
    view = Explorer([hrope.load_run(trained())], {}).view(Query(source={"run": 0, "text": text}))
    assert len(view["paragraphs"]) == paragraphs
    assert "".join(view["tokens"]) == text


PASTED = {
    "python": 'def mill(rye):\n    """Grind the rye between two stones, as we do.\n\n    The wheel turns slowly when '
    'the river is low.\n    It stops in a hard frost.\n    """\n    return rye\n\n\nx = 1',
    "javascript": "// it's here\nfunction mill(rye) {\n  const flour = grind(rye);\n\n  return flour;\n}",
    "html": "<ul>\n  <li>Rye</li>\n  <li>Wheat and barley</li>\n</ul>",
    "yaml": "mill:\n  river: Wye\n  stones: 2",
    "list": "To buy\n- rye\n- two stones\n1. a wheel",
}


@pytest.mark.parametrize("kind", PASTED)
def test_a_run_on_python_reads_only_python_as_python_and_a_line_of_the_rest_as_a_sentence(trained, kind):
    explorer, text = Explorer([hrope.load_run(trained("corpus.layout=python"))], {}), PASTED[kind]
    view = explorer.view(Query(source={"run": 0, "text": text}))
    assert "".join(view["tokens"]) == text and view["layout"] == ("python" if kind == "python" else "code")
    assert len(view["sentences"]) == (4 if kind == "python" else len(list(filter(None, text.splitlines()))))


def test_the_rounding_error_covers_that_of_a_model_with_large_logits(runs):
    run, query = runs[0], Query(source={"run": 0}, edits=(3,))
    assert Explorer([run], {}).view(query)["models"][0]["rounding"] < 1e-5
    run.model.final_norm.weight.data *= 1000
    (shown,) = Explorer([run], {}).view(query)["models"]
    window = run.window(text := run.corpus.split("test").document(0, run.context), "test/0", 0, len(text))
    run.model.double()
    old, new = (run.token_losses(window.tokens, coords) for coords in (window.coords, run.split(window.coords, 3)))
    error = (torch.tensor(shown["lossChange"]) - (new - old)).square().mean().sqrt()
    assert error > 1e-4 and 0.3 < shown["rounding"] / error < 3


def test_what_the_server_refuses(url, cli, runs):
    port, query = url.port, {"source": {"run": 0}}
    for wrong in ("", "token=", url.query[:-1], url.query + "0", "token=%C3%A9%FF"):
        for path, body in (("runs", None), ("documents", query), ("view", query), ("point", query)):
            status, answer = ask(url._replace(query=wrong), f"/api/{path}", body)
            assert status == 403 and list(json.loads(answer)) == ["error"] and "access token" in answer
    assert url.query.removeprefix("token=") not in ask(url._replace(query=""), "/")[1]
    status, listing = ask(url, "/api/runs", Host=f"localhost:{port}", Origin=f"http://localhost:{port}")
    assert status == 200 and len(json.loads(listing)["runs"]) == 3 and "damaged" in json.loads(listing)["notices"][0]
    for headers in (
        {"Host": f"example.org:{port}"},
        {"Origin": "http://example.org"},
        {"Origin": "http://127.0.0.1:1"},
    ):
        assert ask(url, "/api/runs", **headers)[0] == ask(url, "/", **headers)[0] == 403
    assert ask(url, "/../views.py")[0] == 404
    dropped = http.client.HTTPConnection(url.netloc)
    dropped.request("POST", f"/api/view?{url.query}", "{", {"Content-Length": "100"})
    dropped.close()
    for change, message in (
        ({"source": {"run": 0, "text": " \n"}}, "The text is empty"),
        ({"source": {"run": 0, "text": "Bane tiso. " * 400}}, "reads 2 to 256 tokens"),
        ({"source": {"run": 0, "text": "a" * 3_000_000}}, "far longer"),
        ({"source": {"run": 3}}, "no such run"),
        ({"source": {"run": str(runs[0].folder)}}, "cannot be read"),
        ({"source": {"run": 0, "document": 999}}, "no such held-out document"),
        ({"control": 0}, "no control"),
        ({"edits": [9999]}, "from 1 to"),
        ({"head": [0, 7]}, "no head 7"),
    ):
        status, answer = ask(url, "/api/view", {"source": {"run": 0}} | change)
        assert status in (400, 413) and message in answer
    (runs[2].folder / "last.safetensors").write_bytes(b"broken since")
    assert "last.safetensors" in ask(url, "/api/view", {"source": {"run": 2}})[1]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in cli("explore", runs[0].folder, f"port={taken.getsockname()[1]}").failed()
    assert "does not exist" in cli("explore", "nowhere", "port=0").failed()


@pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH; install it, or set HROPE_CHROMIUM")
def test_picking_pasting_pointing_editing_reloading_and_saving_in_a_browser(url, runs, cli):
    from playwright.sync_api import expect

    run, faults, asked = runs[0], [], []
    tokens, coords = run.encode(TEXT)
    at, last = int((coords[:, 0] == 0).sum()), len(tokens) - 1
    merged = run.merge(coords, at)

    def as_shown(value, digits=3):
        return f"{value:+z.{digits}f}".replace("-", "\u2212")

    with open_page(viewport={"width": 390, "height": 800}) as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(url._replace(query="").geturl())
        expect(page.locator("#error")).to_contain_text("Open the whole URL")
        assert page.goto(url.geturl()).headers["referrer-policy"] == "same-origin"
        settle(page)
        own, control = page.locator("section").nth(0), page.locator("section").nth(1)
        expect(page.locator("#notices")).to_contain_text("z<b>damaged")
        page.select_option("#document", "1")
        settle(page)
        opening = run.decode(torch.tensor(run.corpus.split("test").document(1, 3).tokens))
        assert "".join(own.locator(".token").all_text_contents()).startswith(opening)
        expect(page.locator("#document option:checked")).to_contain_text(opening)

        page.select_option("#document", "pasted")
        page.click("#show")
        expect(page.locator("#error")).to_contain_text("The text is empty")
        page.fill("#pasted", "Bane tiso. Nene baba ra.")
        page.click("#show")
        expect(own.locator("figcaption").last).to_contain_text("too few paragraphs")
        expect(own.locator(".grid button")).to_have_text([""] * 4)
        page.fill("#pasted", TEXT)
        page.click("#show")
        expect(own.locator(".token")).to_have_count(len(tokens))
        assert "".join(own.locator(".token").all_text_contents()).replace("↵", "") == TEXT.replace("é", "·é")
        expect(own.locator("figcaption").last).to_contain_text("1 to 2 paragraphs back")
        grid = Explorer(runs, {}).view(Query(source={"run": 0, "text": TEXT}))["models"][0]["grid"]
        expect(own.locator(".grid button")).to_have_text([as_shown(depth, 2) for depth in np.ravel(grid)])
        assert not page.locator("img").count() and page.evaluate("document.documentElement.scrollWidth") <= 390

        own.locator('[data-token="5"]').hover()
        expect(control.locator(".query")).to_have_attribute("data-token", "5")
        assert own.locator('.token[style*="background"]').count() == 6
        own.locator('[data-head="1,0"]').click()
        expect(own.locator(".legend")).to_contain_text("layer 1, head 0")
        own.locator(f'[data-token="{last}"]').click()
        expect(own.locator(".query")).to_have_attribute("data-token", str(last))
        page.keyboard.press("ArrowLeft")
        parts = [part[1, 0, last, last - 1] for part in run.scores(tokens, coords).values()]
        expect(own.locator(".parts dd:not(.bar)")).to_have_text([*map(as_shown, parts), as_shown(sum(parts))])

        bars = page.evaluate("[...document.querySelectorAll('.bar')].map((bar) => parseFloat(bar.style.width))")
        values = [abs(float(x.replace("\u2212", "-"))) for x in page.locator(".parts dd:not(.bar)").all_text_contents()]
        np.testing.assert_allclose(np.array(bars) * max(values) / 50, values, atol=2e-3)  # one scale for both panels

        unedited = own.locator(".effect").text_content()
        own.locator(f'.mark[data-at="{at}"]').click()
        for panel, model in ((own, run), (control, runs[1])):
            change = model.token_losses(tokens, merged) - model.token_losses(tokens, coords)
            expect(panel.locator(".effect")).to_contain_text(f"loss changes by {as_shown(change.sum())}")
        expect(own.locator(".mark.edited")).to_have_text("|")
        own.locator('[data-token="4"]').click()
        own.locator('[data-token="7"]').hover()
        expect(control.locator(".key")).to_have_attribute("data-token", "4")
        page.mouse.move(0, 0)
        link, numbers = page.url, page.locator("main").inner_html()
        assert "(layer 1, head 0) changes by" in numbers and "step 4" in numbers
        page.reload()
        settle(page)
        assert page.locator("main").inner_html() == numbers and page.url == link
        expect(page.locator("#pasted")).to_have_value(TEXT)

        with page.expect_download() as saved:
            page.click("#save")
        figure = ElementTree.parse(saved.value.path()).getroot()
        assert {node.tag.partition("}")[2] for node in figure.iter()} == {"svg", "rect", "text"}
        drawn = "".join("".join(figure.itertext()).split())
        for part in (*own.locator(".effect, .pair, .text").all_text_contents(), "<img src=x"):
            assert "".join(part.split()) in drawn

        for damaged, message in (
            (link[:-5], "incomplete or mistyped"),
            (link[: link.index("Melso")], "cut short"),
            (link + "0", "at step 40"),
            (link.replace("head=1-0", "head=1"), "a layer and a head"),
            (link.replace("head=1-0", "head=1-9"), "no head 9"),
            (link.replace("edits=", "edits=9999-"), "from 1 to"),
            (link + "&layout=poem", "layout cannot be read"),
            (link + "&<img>=1", 'unknown setting "<img>"'),
        ):
            page.goto(damaged)
            expect(page.locator("#error")).to_contain_text(message)
            assert not page.locator("section, img").count()
        page.goto(link)
        expect(own.locator(".mark.edited")).to_have_text("|")

        # Another run gets the same edit, head and pair. One that cannot be opened leaves the menus as they were.
        effect, pair = control.locator(".effect").text_content(), control.locator(".pair").text_content()
        page.select_option("#run", "1")
        expect(page.locator("section h2")).to_have_text(
            [f"{name} on text, seed 0, step 4" for name in ("random_axial", "hierarchical")]
        )
        assert (own.locator(".effect").text_content(), own.locator(".pair").text_content()) == (effect, pair)
        weights = (runs[2].folder / "last.safetensors").rename(runs[2].folder / "away")
        page.select_option("#run", "2")
        expect(page.locator("#error")).to_contain_text("last.safetensors")
        expect(page.locator("#run")).to_have_value("1")
        weights.rename(runs[2].folder / "last.safetensors")
        page.select_option("#run", "0")
        page.select_option("#control", label="rope")
        expect(control.locator(".effect")).to_contain_text("no edit reaches it")
        page.click("#undo")
        expect(own.locator(".effect")).to_have_text(unedited)
        expect(page.locator("#undo")).to_be_disabled()

        # A second explorer has a token of its own, and opening it leaves the first one working.
        other, tab = printed_url(cli("explore", runs[2].folder, "port=0")), page.context.new_page()
        assert ask(other._replace(query=url.query), "/api/runs")[0] == 403
        tab.goto(other._replace(fragment=urlsplit(link).fragment).geturl())
        expect(tab.locator("#error")).to_contain_text(f"folder ends in {run.manifest.identity}")
        tab.select_option("#run", "0")
        expect(tab.locator("section h2")).to_have_text(["rope on text, seed 0, step 4"])
        tab.close()
        page.reload()
        settle(page)
        expect(page.locator("#run option")).to_have_count(3)
        assert not page.context.cookies()  # a browser would send one to every local port
    assert not faults and {urlsplit(address).netloc for address in asked} == {url.netloc}


@pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH; install it, or set HROPE_CHROMIUM")
def test_pasted_lines_a_change_of_layout_and_a_tasks_wrong_answer_in_a_browser(cli, trained):
    from playwright.sync_api import expect

    task = hrope.load_run(next(ROOT.glob("tests/formats/3/task/*")))
    url = printed_url(cli("explore", trained(), task.folder, "port=0"))
    with open_page() as page:
        page.goto(url.geturl())
        settle(page)
        page.select_option("#run", label="hierarchical on text, seed 0, step 4")
        settle(page)
        page.select_option("#document", "pasted")
        page.click("#show")
        expect(page.locator("#error")).to_contain_text("The text is empty")
        for text in PASTED.values():
            page.fill("#pasted", text)
            expect(page.locator("#error")).to_be_empty()
            page.click("#show")
            settle(page)
            assert re.sub("[↵¶|]", "", page.locator(".text").inner_text()).splitlines() == text.splitlines()
        page.select_option("#layout", "lines")
        expect(page.locator(".mark")).to_contain_text(["¶"] * 3)

        page.route("**/api/point*", lambda route: route.abort(), times=1)
        page.hover('[data-token="2"]')
        expect(page.locator("#error")).to_contain_text("does not answer")
        page.hover('[data-token="3"]')
        expect(page.locator("#error")).to_be_empty()

        page.goto(url._replace(fragment=f"run={task.manifest.identity}-{task.step}").geturl())
        expect(page.locator("#about")).to_contain_text("size 1, example 0")
        page.select_option("#document", label="size 2, example 3")
        expect(page.locator("#about")).to_contain_text("size 2, example 3")
        example = task.corpus.example("test/3", 2)
        window = task.window(example.stream, "test/33", 0, len(example))
        coords = window.coords.clone()
        coords[:, 0] = window.true["paragraph"]
        given = task.model(window.tokens[None], coords[None])[0].argmax(dim=-1)
        wrong = [at for at in example.answers if given[at - 1] != example.tokens[at]]
        answers = [chr(given[at - 1]) for at in wrong]
        expect(page.locator(".given")).to_have_text([each if each.isprintable() else "·" for each in answers])
        expect(page.locator(".query")).to_have_attribute("data-token", str(wrong[0]))
        page.locator(".query").click()
        page.hover('[data-token="1"]')
        share = task.attention(window.tokens, coords).mean(dim=(0, 1))[wrong[0] - 1, 1]
        expect(page.locator(".pair")).to_contain_text(f"({wrong[0] - 1}), whose attention is shown")
        expect(page.locator(".pair")).to_contain_text(f"(1) {100 * share:.3g}% of its attention")
