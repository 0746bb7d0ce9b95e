// The buttons, the pointer and the window.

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
