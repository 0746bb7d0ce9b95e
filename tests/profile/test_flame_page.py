"""The HTML flame graph, in Chromium.

Grouped by process, support.flame_profiles.shop is drawn like this:

    6  peek
    5  parse              vfs_write
    4  parse              write       escape
    3  serve                          view      parse
    2  main                                     [incomplete: no-table]
    1  shop                                     cron
    0  all
       0%                 40%         65%       85%
"""

import re
from xml.etree import ElementTree

import pytest
from flame_graph import large_profile

from ebpfprof.profile.conventions import with_notes
from ebpfprof.profile.model import ValueType

from support.flame_page import FlamePage, chromium
from support.flame_profiles import HOSTILE_AS_SHOWN, at, changed, encoded, hostile, profile_of, shop
from support.profiler import Profiler
from support.tools import go_pprof

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def one_tab():
    with chromium() as browser:
        yield FlamePage(browser)


@pytest.fixture
def page(one_tab):
    one_tab.errors.clear()
    one_tab.tab.emulate_media(color_scheme="light")
    one_tab.tab.mouse.move(0, 0)
    yield one_tab
    assert one_tab.errors == []


@pytest.fixture
def show(page, tmp_path):
    def show(profile):
        (tmp_path / "graph.html").write_bytes(encoded(profile, ".html"))
        return page.open(tmp_path / "graph.html")

    return show


def svg_fills(profile):
    frames = ElementTree.fromstring(encoded(profile, ".svg")).iterfind("{*}g")
    return {g[0].text.partition("\n")[0]: bytes.fromhex(g[1].get("fill")[1:]) for g in frames}


def test_a_recording_shows_what_pprof_shows(page, build, tmp_path):
    with Profiler(tmp_path, "libbpf") as profiler:
        outputs = [f"--output={tmp_path}/chain.{end}" for end in ("html", "svg", "pprof")]
        profiler.record(*outputs, "--", build("chain.c"))
    top = go_pprof("-top", "-nodefraction=0", tmp_path / "chain.pprof")
    table = page.open(tmp_path / "chain.html").table()
    for name in ("leaf", "middle", "main"):
        shares = re.search(rf"(\S+)% +\S+% +\S+ +(\S+)% +{name}$", top, re.MULTILINE).groups()
        shown = [float((share or "0").strip("<%")) for share in table[name]]
        assert shown == pytest.approx(list(map(float, shares)), abs=0.11)
    assert page.text("h1").startswith("chain")
    assert ">middle</text>" in (tmp_path / "chain.svg").read_text()


def test_it_loads_nothing_and_cannot(one_tab, tmp_path):
    (tmp_path / "graph.html").write_bytes(encoded(shop(), ".html"))
    page = FlamePage(one_tab.tab.context.browser)  # its own, for the errors that it will log
    page.open(tmp_path / "graph.html")
    assert page.requests == [(tmp_path / "graph.html").as_uri()]
    (tmp_path / "other.js").write_text("document.title = 'run'")
    refused = page.tab.evaluate("""() => new Promise(done => {
        const refused = new Set();
        addEventListener("securitypolicyviolation", event =>
            refused.add(event.effectiveDirective).size === 3 && done([...refused]));
        setTimeout(() => done([...refused]), 120_000);
        const add = (tag, fields) =>
            document.body.append(Object.assign(document.createElement(tag), fields));
        add("script", {src: "other.js"});
        add("script", {textContent: "document.title = 'run'"});
        add("img", {src: "other.js"});
        add("link", {rel: "stylesheet", href: "other.js"});
    })""")
    assert set(refused) == {"script-src-elem", "img-src", "style-src-elem"}
    assert page.tab.title() != "run"
    page.tab.close()


def test_frames_their_colours_and_their_details(show):
    page, fills = show(shop()), svg_fills(shop())
    places = {"serve": (0.6, 3), "peek": (0.25, 6), "vfs_write": (0.6, 5), "view": (0.8, 3)}
    places |= {"escape": (0.8, 4), "[incomplete: no-table]": (0.998, 2)}
    for name, place in places.items():
        assert (page.hover(*place), page.colour(*place)) == (name, fills[name])
    assert len({fills[name] for name in places}) == len(places)
    assert "its debug file may have one" in page.text("#details")
    assert page.texts("#legend li") == [
        *("native", "managed", "kernel", "inlined", "15.0% incomplete")
    ]
    page.hover(0.8, 4)
    assert page.texts("#details .tag")[:2] == ["managed", "inlined"]
    page.hover(0.2, 4)
    assert page.texts("#details .fact") == [
        *("Total 40.0% 4 s", "Self 10.0% 1 s", "/src/parse.c:10 30.0%", "parse.c:20 10.0%")
    ]
    assert page.text("#tip") == "parse 40.0% · 4 s"


def test_zoom_and_search(show):
    page = show(shop())
    page.tab.fill("#search", "PARSE")
    assert page.text("#matched") == "no match"
    page.tab.fill("#search", "pars|^view$")
    assert page.text("#matched") == "75.0% matched"  # the recursion counts once
    assert set(page.table()) == {"parse", "view"}
    assert page.colour(0.6, 3) == page.colour(0.6, 5) != page.colour(0.8, 3)

    page.click(0.6, 3)
    assert [page.hover(across, 4) for across in (0.6, 0.63)] == ["parse", "write"]
    assert page.text("#matched") == "75.0% matched, 61.5% of zoom"
    assert page.table() == {"parse": ("10.0%", "40.0%")}
    page.tab.click("#reset")
    assert page.hover(0.8, 3) == "view"
    page.tab.click("#legend button")  # its text is no regular expression
    assert page.text("#matched") == "15.0% matched"


def test_inverted(show):
    page = show(shop())
    page.tab.select_option("#group", "")
    page.tab.click("#invert")
    leaves = [page.hover(across, 1) for across in (0.29, 0.31, 0.56, 0.81)]
    assert leaves == ["peek", "parse", "vfs_write", "escape"]
    assert [page.hover(across, 2) for across in (0.44, 0.46)] == ["[incomplete: no-table]", "serve"]


def test_the_table_sorts_and_finds(show):
    page = show(shop())
    assert list(page.table().items())[:2] == [
        ("peek", ("30.0%", "30.0%")),
        ("parse", ("25.0%", "55.0%")),
    ]
    page.tab.click("th[data-column=total]")
    assert list(page.table())[:3] == ["main", "serve", "parse"]
    page.tab.click("th[data-column=name]")
    names = list(page.table())
    assert names == sorted(names)
    page.tab.click("th[data-column=name]")
    assert list(page.table()) == names[::-1]
    page.tab.click("td[title=write]")
    assert page.text("#matched") == "25.0% matched"
    assert page.texts("tr.picked .name") == ["write"]


def test_measure_process_and_thread(show):
    page = show(shop())
    assert page.texts("#process option") == ["all", "shop 10 · 85.0%", "cron 20 · 15.0%"]
    page.tab.select_option("#process", index=1)
    assert page.text("#summary") == "cpu: 8.50 s"
    assert page.texts("#thread option") == ["all", "shop 10 · 58.8%", "worker 11 · 41.2%"]
    page.tab.select_option("#thread", index=2)
    assert page.table()["vfs_write"] == ("71.4%", "71.4%")
    page.tab.select_option("#measure", label="samples")
    assert page.table()["vfs_write"] == ("50.0%", "50.0%")
    page.tab.select_option("#process", index=2)
    assert page.text("#summary") == "samples: 1"


def test_the_keyboard_alone(show):
    page = show(shop())
    steps = [
        ("ArrowUp ArrowUp ArrowUp", "serve"),
        ("ArrowRight", "view"),
        ("l", "parse"),
        ("ArrowDown", "[incomplete: no-table]"),
        ("ArrowLeft k Enter k l", "write"),
        ("Backspace", "serve"),
        ("Escape", "all"),
        ("/ p e Enter", "peek"),
        ("n", "escape"),
        ("N", "peek"),
        ("Escape / w Enter", "write"),
        ("n", "view"),
        ("Escape i j j", "peek"),
    ]
    for keys, name in steps:
        page.press(*keys.split())
        assert page.described == name, keys
    page.press("p", "R", "m")
    assert page.text("#summary") == "samples: 2"
    page.press("s", *["Tab"] * 4, "ArrowDown", "Enter")
    assert page.tab.input_value("#search") == "^serve$"
    page.press("t", "?")
    assert page.tab.is_hidden("table")
    assert "zoom to the frame" in page.text("dialog")
    page.press("Escape")
    assert page.tab.is_hidden("dialog")


def test_light_and_dark(show, page):
    page.tab.emulate_media(color_scheme="dark")
    show(shop())
    looks = []
    for _ in ("dark", "light"):
        background = page.tab.evaluate("getComputedStyle(document.body).backgroundColor")
        looks.append((int(re.search(r"\d+", background)[0]) > 128, min(page.colour(0.25, 0)) > 128))
        page.press("d")
    assert looks == [(False, False), (True, True)]


def test_a_scaled_base_stays_in_view(show):
    note = "The base is scaled by 2, to the same total."
    assert show(with_notes(changed(), note)).tab.inner_text("#notes") == note
    assert not show(changed()).tab.is_visible("#notes")


def test_a_difference(show):
    page, fills = show(changed()), svg_fills(changed())
    for name, across in {
        "grew": 0.3,
        "same": 0.6,
        "shrank": 0.8,
        "new": 0.94,
        "gone": 0.997,
    }.items():
        assert (page.hover(across, 2), page.colour(across, 2)) == (name, fills[name])
    assert page.text("#summary") == "cpu: 10 s → 12 s, +20.0%"
    assert [own for own, _ in page.table().values()][:4] == [
        "+40.0%",
        "\u221230.0%",
        "+20.0%",
        "\u221210.0%",
    ]
    assert page.tab.is_hidden("#process")


def test_names_stay_text(show):
    page = show(hostile())
    assert tuple(page.table()) == HOSTILE_AS_SHOWN
    page.press("k", "k")
    for name in HOSTILE_AS_SHOWN:
        assert (page.described, page.texts("#details code")) == (name, [f"{name}:1"])
        page.press("f")
        assert page.text("#matched").endswith("% matched")
        page.press("l")
    assert page.tab.title().startswith(HOSTILE_AS_SHOWN[0])
    assert [page.tab.locator(tag).count() for tag in ("img", "script", "svg")] == [0, 2, 1]


def test_foreign_and_empty_profiles(show):
    rows = [([at("new", None)], (3072,), ()), ([], (1024,), ())]
    page = show(profile_of(*rows, types=(ValueType("space", "bytes"),)))
    assert (page.text("#summary"), page.table()) == ("space: 4 KiB", {"new": ("75.0%", "75.0%")})
    assert page.tab.locator("select:visible").count() == 0

    show(profile_of())
    page.press(*"kjhlfnNistmprgd", "Enter", "Backspace", "Escape")
    assert page.text("#notice") == "This profile has no samples."
    assert "NaN" not in page.text("body")


def test_a_match_too_narrow_and_too_deep_to_see_is_brought_into_view(show):
    deep = [at(f"f{n}") for n in range(3000)]
    page = show(profile_of((deep, (1, 10**6), ()), ([*deep, at("needle")], (1, 1), ())))
    page.press("/", *"needle", "Enter")
    assert (page.described, page.text("#matched")) == ("needle", "<0.1% matched, 100.0% of zoom")
    top = page.tab.locator("canvas").bounding_box()["y"]
    page.tab.mouse.move(500, top + 24)
    assert page.text("#tip strong") == "needle"


def test_many_stacks_add_up(show):
    profile = large_profile(5000)
    page = show(profile)
    page.tab.fill("#search", "module7::")
    total = sum(sample.values[1] for sample in profile.samples)
    hits = [s for s in profile.samples if any("module7::" in p.function.name for p in s.stack)]
    assert page.text("#matched") == f"{sum(s.values[1] for s in hits) / total:.1%} matched"
