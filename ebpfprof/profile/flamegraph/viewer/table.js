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
    const by = (weight, a, b) => Math.abs(b[weight].net) - Math.abs(a[weight].net);
    rows.sort(
      column === "name" ? byName : (a, b) => by(column, a, b) || by("total", a, b) || byName(a, b),
    );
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
    const parts = [
      element("span", "", figures.amount(weight)),
      element("b", "", figures.share(weight)),
    ];
    const cell = element("td", "weight", ...parts);
    if (figures.isDifference && weight.net) cell.classList.add(weight.net > 0 ? "grew" : "shrank");
    cell.style.setProperty("--share", Math.abs(weight.net) / (tree.root.before || tree.root.after));
    return cell;
  }
}

// This visits every frame of every stack, hence the flat arrays: [before, after] for each function.
function weighFunctions(tree, node) {
  const { names, bounds, sites, siteFunctions } = tree.profile;
  const selves = new Float64Array(2 * names.length);
  const totals = new Float64Array(2 * names.length);
  const lastSeenIn = new Int32Array(names.length).fill(-1); // so that recursion counts once
  for (let n = node.first; n < node.end; n++) {
    const sample = tree.samples[n];
    const size = Math.abs(tree.weights[sample]);
    const side = tree.weights[sample] < 0 ? 0 : 1;
    let fn = -1;
    for (let at = bounds[sample], end = bounds[sample + 1]; at < end; at++) {
      fn = siteFunctions[sites[at]];
      if (lastSeenIn[fn] !== sample) totals[2 * fn + side] += size;
      lastSeenIn[fn] = sample;
    }
    if (fn >= 0) selves[2 * fn + side] += size;
  }
  const weight = (sums, fn) => new Weight(sums[2 * fn], sums[2 * fn + 1]);
  return names
    .map(
      (name, fn) =>
        lastSeenIn[fn] >= 0 && { fn, name, self: weight(selves, fn), total: weight(totals, fn) },
    )
    .filter(Boolean);
}
