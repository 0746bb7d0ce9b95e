// The view's state, and the actions that change it.

const LEGIBLE = 4; // pixels; the cursor zooms in before it steps onto anything narrower

class Viewer {
  // `picked` is the name of the function that is searched for, if it was chosen and not typed.
  view = { tree: null, figures: null, zoom: null, cursor: null, search: null, picked: null };

  constructor(profile) {
    this.profile = profile;
    this.paint = new Paint(profile);
    this.graph = new Graph(this.view, this.paint);
    this.table = new Table(this.view, this.paint, (name) => this.pick(name));
    this.choices = new Choices(profile, () => this.rebuild());
  }

  rebuild() {
    const { view, choices } = this;
    const old = view.tree;
    const tree = (view.tree = choices.tree(isPressed("invert")));
    const figures = (view.figures = new Figures(
      choices.measure,
      tree.root,
      this.profile.isDifference,
    ));
    const isAlike = old?.isInverted === tree.isInverted;
    view.zoom = view.cursor = isAlike ? tree.follow(view.zoom) : tree.root;

    const { root } = tree;
    const total = figures.total(root);
    byId("summary").textContent = [`${choices.measure.name}: ${total}`, ...this.profile.when].join(
      " · ",
    );
    byId("notice").textContent = this.profile.owners.length
      ? "Nothing has any weight here. Try another measure, process or thread."
      : "This profile has no samples.";
    byId("notice").hidden = root.size > 0;
    this.graph.layOut();
    this.graph.scrollToBranches();
    this.showLegend();
    this.find(byId("search").value, view.picked);
  }

  showLegend() {
    byId("legend").replaceChildren(
      ...this.paint.legend(this.view.tree, () => this.find("[incomplete: ")),
    );
  }

  show() {
    const { tree, zoom, cursor, search, figures } = this.view;
    byId("reset").hidden = !zoom.parent;
    const matched = search?.weightIn(tree.root);
    let said = !search ? "" : matched.size ? `${figures.share(matched)} matched` : "no match";
    if (matched?.size && zoom.parent && !figures.isDifference) {
      said += `, ${figures.share(search.weightIn(zoom), zoom)} of zoom`;
    }
    byId("matched").value = said;
    this.graph.draw();
    this.table.show();
    this.describe(cursor);
  }

  fit() {
    this.graph.layOut();
    this.show();
  }

  describe(node) {
    showDetails(this.view, this.paint, node);
  }

  find(text, picked = null) {
    byId("search").value = text;
    this.view.picked = picked;
    this.view.search = text ? new Search(this.view.tree, text) : null;
    this.show();
  }

  pick(name) {
    if (name === this.view.picked) this.find("");
    else this.find(exactly(name), name);
  }

  pickCursor() {
    this.pick(this.profile.names[this.view.cursor.fn]);
  }

  zoomTo(node, cursor = node) {
    Object.assign(this.view, { zoom: node, cursor });
    this.graph.layOut();
    this.graph.scrollToBranches();
    if (cursor.parent) this.graph.scrollTo(cursor);
    this.show();
  }

  zoomOut() {
    const { zoom } = this.view;
    // A caller of the same weight would look just the same.
    let wider = zoom;
    while (wider.parent && wider.size === zoom.size) wider = wider.parent;
    this.zoomTo(wider, zoom);
  }

  backOut() {
    if (this.view.search) this.find("");
    else this.zoomTo(this.view.tree.root);
  }

  moveTo(node) {
    if (!node) return;
    const { view, graph } = this;
    graph.port.focus(); // or Enter would press the button that was last clicked
    const isInView = view.zoom.contains(node) ? graph.widthOf(node) >= LEGIBLE : node.contains(view.zoom);
    if (!isInView) {
      const isLegibleIn = (outer) => node.size * graph.width >= outer.size * LEGIBLE * 2;
      this.zoomTo([view.tree.root, ...node.path()].find(isLegibleIn) ?? node, node);
      return;
    }
    view.cursor = node;
    graph.scrollTo(node);
    graph.draw();
    this.describe(node);
  }

  // Up the screen for 1, and down for -1.
  climb(direction) {
    const { tree, zoom, cursor } = this.view;
    if (direction > 0 === tree.isInverted) this.moveTo(cursor.parent);
    else this.moveTo(zoom.path()[cursor.depth] ?? tree.childrenOf(cursor)[0]);
  }

  // To a sibling however narrow, or else to the next frame in the row.
  sidestep(direction) {
    const { tree, zoom, cursor } = this.view;
    const beside = (nodes) => nodes[nodes.indexOf(cursor) + direction];
    if (cursor.depth <= zoom.depth) return;
    const row = (this.graph.rows[cursor.depth] ?? []).map((box) => box.node).filter(Boolean);
    this.moveTo(beside(tree.childrenOf(cursor.parent)) ?? beside(row));
  }
}
