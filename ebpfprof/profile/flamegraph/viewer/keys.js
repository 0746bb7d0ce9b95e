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

// Keys that mean something else in one place.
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
