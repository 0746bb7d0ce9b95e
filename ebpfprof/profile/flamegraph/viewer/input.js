// Handlers for the buttons, the pointer and the window.

function bindButtons(viewer) {
  const { view, table } = viewer;
  const toggle = (id, act) => {
    byId(id).onclick = () => {
      byId(id).setAttribute("aria-pressed", !isPressed(id));
      act();
    };
  };
  toggle("invert", () => viewer.rebuild());
  toggle("show-table", () => {
    table.panel.hidden = !isPressed("show-table");
    viewer.fit();
  });
  byId("reset").onclick = () => viewer.zoomTo(view.tree.root);
  byId("search").oninput = ({ target }) => viewer.find(target.value);
  byId("show-help").onclick = () => byId("help").showModal();
  byId("help").onclick = ({ target }) => target === byId("help") && target.close();
}

function bindTheme(viewer) {
  const { view, paint } = viewer;
  const setDark = (isDark) => {
    paint.isDark = isDark;
    document.documentElement.dataset.theme = isDark ? "dark" : "light";
    if (!view.tree) return;
    viewer.showLegend();
    viewer.show();
  };
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.onchange = () => setDark(system.matches);
  byId("theme").onclick = () => setDark(!paint.isDark);
  setDark(system.matches);
}

function bindPointer(viewer) {
  const { view, graph } = viewer;
  let hovered = null;
  const hover = (node, event) => {
    showTip(view, node, event);
    graph.canvas.classList.toggle("on-frame", Boolean(node));
    if (node !== hovered) viewer.describe(node ?? view.cursor);
    hovered = node;
  };
  graph.canvas.onmousemove = (event) => hover(graph.nodeAt(event), event);
  graph.canvas.onmouseleave = (event) => hover(null, event);
  graph.canvas.onclick = (event) => {
    const node = graph.nodeAt(event);
    hover(null, event);
    if (node) viewer.zoomTo(node);
  };
  graph.port.onscroll = () => graph.draw();
  const isResized = () =>
    graph.width !== graph.port.clientWidth || graph.height !== graph.port.clientHeight;
  new ResizeObserver(() => isResized() && viewer.fit()).observe(graph.port);
}

// The keyboard. One list gives both the bindings and the help.

const KEY_CAPS = { ArrowUp: "↑", ArrowDown: "↓", ArrowLeft: "←", ArrowRight: "→", Escape: "Esc" };

function bindKeys(viewer) {
  const bindings = [
    [["ArrowUp", "k"], "the frame above", () => viewer.climb(1)],
    [["ArrowDown", "j"], "the frame below", () => viewer.climb(-1)],
    [["ArrowLeft", "h"], "the frame to the left", () => viewer.sidestep(-1)],
    [["ArrowRight", "l"], "the frame to the right", () => viewer.sidestep(1)],
    [["Enter"], "zoom to the frame", () => viewer.zoomTo(viewer.view.cursor)],
    [["Backspace"], "zoom out a step", () => viewer.zoomOut()],
    [["Escape"], "clear the search, then the zoom", () => viewer.backOut()],
    [["/"], "search", () => byId("search").select()],
    [["n"], "the next match, from the heaviest", () => viewer.moveTo(viewer.view.search?.next())],
    [["N"], "the previous match", () => viewer.moveTo(viewer.view.search?.previous())],
    [["f"], "find this function everywhere", () => viewer.pickCursor()],
    [["i"], "invert", () => byId("invert").click()],
    [["t"], "the table; Tab leads into it", () => byId("show-table").click()],
    [["s"], "sort by the next column", () => viewer.table.sortByNext()],
    [["m", "M"], "next, previous measure", (key) => cycle("measure", key)],
    [["p", "P"], "next, previous process", (key) => cycle("process", key)],
    [["r", "R"], "next, previous thread", (key) => cycle("thread", key)],
    [["g"], "group by process or thread", (key) => cycle("group", key)],
    [["d"], "light or dark", () => byId("theme").click()],
    [["?"], "this help", () => byId("help").showModal()],
  ];
  for (const [keys, meaning] of bindings) {
    const caps = keys.map((key) => element("kbd", "", KEY_CAPS[key] ?? key));
    byId("keys").append(element("dt", "", ...caps), element("dd", "", meaning));
  }
  const actions = new Map(bindings.flatMap(([keys, , act]) => keys.map((key) => [key, act])));

  addEventListener("keydown", (event) => {
    const { key, target } = event;
    const isShortcut = event.ctrlKey || event.metaKey || event.altKey;
    if (isShortcut && !event.getModifierState("AltGraph")) return;
    const own = ownKeys(target, viewer);
    const act = own[key] ?? (leavesAlone(target, key) ? null : actions.get(key));
    if (!act) return;
    event.preventDefault();
    act(key);
  });
}

// Keys whose meaning depends on the focused element.
function ownKeys(target, viewer) {
  if (byId("help").open) return { "?": () => byId("help").close() };
  if (target === byId("search")) {
    const leaveAnd = (act) => () => {
      byId("graph").focus();
      act();
    };
    return {
      Enter: leaveAnd(() => viewer.moveTo(viewer.view.search?.next())),
      Escape: leaveAnd(() => viewer.find("")),
    };
  }
  if (!target.matches("tbody tr")) return {};
  const up = () => target.previousElementSibling?.focus();
  const down = () => target.nextElementSibling?.focus();
  return { ArrowUp: up, k: up, ArrowDown: down, j: down, Enter: () => target.click() };
}

// Keys that the browser's own controls need.
function leavesAlone(target, key) {
  if (byId("help").open || target.matches("input")) return true;
  if (target.matches("select")) return key === "Enter" || key.startsWith("Arrow");
  return target.matches("button") && key === "Enter";
}

function cycle(id, key) {
  const menu = byId(id);
  if (menu.parentElement.hidden) return;
  const count = menu.querySelectorAll("option:enabled").length;
  menu.selectedIndex = (menu.selectedIndex + (key === key.toLowerCase() ? 1 : count - 1)) % count;
  menu.dispatchEvent(new Event("change"));
}

// Opens the page.

const ROOM_FOR_TABLE = 1300; // pixels

byId("notice").textContent = "";
const viewer = new Viewer(await loadProfile());
byId("notes").textContent = viewer.profile.notes.join(" ");
byId("notes").hidden = !viewer.profile.notes.length;
viewer.table.panel.hidden = innerWidth < ROOM_FOR_TABLE || !viewer.profile.owners.length;
byId("show-table").setAttribute("aria-pressed", !viewer.table.panel.hidden);
for (const bind of [bindButtons, bindTheme, bindPointer, bindKeys]) bind(viewer);
viewer.rebuild();
byId("graph").focus();
document.body.dataset.ready = "";
