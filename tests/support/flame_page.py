"""A flame graph in headless Chromium, seen and worked only as a user could."""

from contextlib import contextmanager

from flame_graph import OFFLINE_FLAGS

from support.tools import tool

MARGIN, ROW = 14, 19
PATIENCE_MS = 120_000


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright  # noqa: PLC0415 - the quick tests lack it

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=tool("chromium"), args=OFFLINE_FLAGS)
        yield browser
        browser.close()


class FlamePage:
    def __init__(self, browser):
        self.tab = browser.new_page(viewport={"width": 1400, "height": 600})
        self.tab.set_default_timeout(PATIENCE_MS)
        self.errors, self.requests = [], []
        self.tab.on("pageerror", lambda error: self.errors.append(error.stack))
        self.tab.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        self.tab.on("request", lambda request: self.requests.append(request.url))

    def open(self, path):
        self.tab.goto(path.as_uri())
        self.tab.wait_for_selector("body[data-ready]")
        return self

    def press(self, *keys):
        for key in keys:
            self.tab.keyboard.press(key)

    def text(self, selector):
        return " ".join(self.tab.inner_text(selector).split())

    def texts(self, selector):
        return self.tab.locator(selector).all_text_contents()

    @property
    def described(self):
        return self.tab.text_content("#details strong")

    def table(self):
        """Name to the shares of self and total, in the table's order."""
        rows = self.tab.eval_on_selector_all(
            "tbody tr",
            """rows => rows.map(({cells: [self, total, name]}) =>
                [name.textContent, ...[self, total].map(cell => cell.lastChild?.textContent)])""",
        )
        return {name: (own, total) for name, own, total in rows}

    def _point(self, across, depth):
        """In the canvas, of a graph that needs no scrolling. `across` goes from 0 to 1."""
        box = self.tab.locator("canvas").bounding_box()
        is_inverted = self.tab.get_attribute("#invert", "aria-pressed") == "true"
        from_root = MARGIN + (depth + 0.5) * ROW
        x = MARGIN + across * (box["width"] - 2 * MARGIN)
        return box, x, from_root if is_inverted else box["height"] - from_root

    def hover(self, across, depth):
        box, x, y = self._point(across, depth)
        self.tab.mouse.move(box["x"] + x, box["y"] + y)
        return self.described

    def click(self, across, depth):
        box, x, y = self._point(across, depth)
        self.tab.mouse.click(box["x"] + x, box["y"] + y)

    def colour(self, across, depth):
        _, x, y = self._point(across, depth)
        read = "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]"
        return bytes(self.tab.eval_on_selector("canvas", read, [int(x), int(y)])[:3])
