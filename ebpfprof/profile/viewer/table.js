// The functions of the stacks in view, by their own weight, their total, or their name.

const PAGE = 100;
const COLUMNS = { self: "Self", total: "Total", name: "Function" };

class Table {
  #column = "self";
  #isReversed = false;
  #limit = PAGE;
  #weighed = null; // the node whose stacks `#rows` sums up
  #rows = [];

  // `onPick` is given the name of a function that the user has chosen.
  constructor(view, paint, onPick) {
    Object.assign(this, { view, paint, onPick, panel: byId("functions") });
    this.body = this.panel.querySelector("tbody");
    this.headers = Object.entries(COLUMNS).map(([column, label]) => {
      const header = element("th", "", element("button", "", label));
      header.dataset.column = column;
      header.onclick = () => this.sortBy(column);
      return header;
    });
    this.panel.querySelector("tr").append(...this.headers);
    byId("more").onclick = () => {
      this.#limit += 5 * PAGE;
      this.show();
    };
  }

  sortBy(column) {
    this.#isReversed = column === this.#column && !this.#isReversed;
    this.#column = column;
    this.panel.scrollTop = 0;
    this.show();
  }

  sortByNext() {
    const columns = Object.keys(COLUMNS);
    this.sortBy(columns[(columns.indexOf(this.#column) + 1) % columns.length]);
  }

  show() {
    if (this.panel.hidden) return;
    const { tree, zoom, search, picked } = this.view;
    if (this.#weighed !== zoom) {
      [this.#weighed, this.#rows, this.#limit] = [zoom, weighFunctions(tree, zoom), PAGE];
    }
    const rows = this.#rows.filter((row) => !search || picked || search.matches[row.fn]);
    const column = this.#column;
    const byName = (a, b) => (a.name < b.name ? -1 : +(a.name > b.name));
    const byWeight = (a, b) => b[column].net - a[column].net || b.total.net - a.total.net;
    rows.sort(column === "name" ? byName : (a, b) => byWeight(a, b) || byName(a, b));
    if (this.#isReversed) rows.reverse();

    const order = (column === "name") === this.#isReversed ? "descending" : "ascending";
    for (const header of this.headers) {
      header.setAttribute("aria-sort", header.dataset.column === column ? order : "none");
    }
    const focused = [...this.body.rows].indexOf(document.activeElement);
    this.body.replaceChildren(...rows.slice(0, this.#limit).map((row, n) => this.#line(row, n)));
    this.body.rows[focused]?.focus();
    byId("more").hidden = rows.length <= this.#limit;
    byId("more").textContent = `${WHOLE.format(rows.length - this.#limit)} more`;
  }

  #line({ fn, name, self, total }, position) {
    const key = swatch(this.paint.fill(this.paint.ofFunction(fn)));
    const label = element("td", "name", !this.view.figures.isDifference && key, name);
    const line = element("tr", "", this.#cell(self), this.#cell(total), label);
    label.title = name;
    line.tabIndex = position ? -1 : 0;
    line.classList.toggle("picked", name === this.view.picked);
    line.onclick = () => this.onPick(name);
    return line;
  }

  #cell(weight) {
    const { figures, tree } = this.view;
    if (!weight.size) return element("td", "weight");
    const parts = [element("span", "", figures.amount(weight)), element("b", "", figures.share(weight))];
    const cell = element("td", "weight", ...parts);
    if (figures.isDifference && weight.net) cell.classList.add(weight.net > 0 ? "grew" : "shrank");
    cell.style.setProperty("--share", Math.abs(weight.net) / (tree.root.before || tree.root.after));
    return cell;
  }
}

function weighFunctions(tree, node) {
  const { names, bounds, sites, siteFunctions } = tree.profile;
  const rows = new Array(names.length).fill(null);
  const lastSeenIn = new Int32Array(names.length).fill(-1); // so that recursion counts once
  for (const sample of tree.samplesOf(node)) {
    const weight = tree.weights[sample];
    for (let at = bounds[sample], end = bounds[sample + 1]; at < end; at++) {
      const fn = siteFunctions[sites[at]];
      const row = (rows[fn] ??= { fn, name: names[fn], self: new Weight(), total: new Weight() });
      if (lastSeenIn[fn] !== sample) row.total.add(weight);
      lastSeenIn[fn] = sample;
      if (at === end - 1) row.self.add(weight);
    }
  }
  return rows.filter(Boolean);
}
