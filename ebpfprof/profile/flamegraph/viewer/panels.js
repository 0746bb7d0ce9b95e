// A frame's details: in full below the graph, and briefly in the tooltip.

const LINES_SHOWN = 4;

function showDetails(view, paint, node) {
  const { tree, figures } = view;
  const { names, kinds, meanings } = tree.profile;
  const { self, lines, binaries } = survey(tree, node);
  const [name, kind] = [names[node.fn], kinds[node.fn]];
  const tags = ["group", "incomplete"].includes(kind)
    ? []
    : [kind, inlining(node), ...binaries].filter(Boolean);
  const heading = element(
    "p",
    "heading",
    swatch(paint.fill(paint.ofNode(node))),
    element("strong", "", name),
    ...tags.slice(0, 4).map((tag) => element("span", "tag", tag)),
  );
  const isInZoom = view.zoom.parent && view.zoom.contains(node);
  const facts = element(
    "p",
    "facts",
    weightFact("Total", node, figures),
    self.size && weightFact("Self", self, figures),
    isInZoom && !figures.isDifference && fact("Of the zoom", figures.share(node, view.zoom)),
  );
  const source = element("p", "source");
  if (meanings.get(name)) source.append(`The callers are unknown: ${meanings.get(name)}.`);
  source.append(...lineFacts(lines, figures));
  if (!node.parent)
    source.append("Click a frame to zoom, or use the arrow keys. Press ? for help.");
  byId("details").replaceChildren(heading, facts, source);
}

function showTip(view, node, { clientX, clientY }) {
  const tip = byId("tip");
  tip.hidden = !node;
  if (!node) return;
  const { figures, tree } = view;
  const weight = figures.isDifference
    ? `${figures.sides(node)} · ${figures.growth(node)}`
    : `${figures.share(node)} · ${figures.amount(node)}`;
  tip.replaceChildren(
    element("strong", "", tree.profile.names[node.fn]),
    element("span", "", weight),
  );
  const left = Math.min(clientX + 14, innerWidth - tip.offsetWidth - 8);
  tip.style.transform = `translate(${Math.max(left, 0)}px, ${clientY + 18}px)`;
}

const fact = (label, value, aside) =>
  element("span", "fact", label && `${label} `, element("b", "", value), aside && ` ${aside}`);

function weightFact(label, weight, figures) {
  if (!figures.isDifference) return fact(label, figures.share(weight), figures.amount(weight));
  return fact(label, figures.sides(weight), figures.growth(weight));
}

function inlining({ inlined, size }) {
  if (!inlined) return "";
  return inlined === size ? "inlined" : `${percent(inlined / size)} inlined`;
}

// Lists the heaviest lines, and shows the full path only once.
function lineFacts(lines, figures) {
  const heaviest = [...lines.values()].sort((a, b) => b.weight.size - a.weight.size);
  const facts = heaviest.slice(0, LINES_SHOWN).map(({ file, line, weight }, n) => {
    const path = n && file === heaviest[0].file ? baseName(file) : file;
    const place = element("code", "", line ? `${path}:${line}` : path);
    return element("span", "fact", place, lines.size > 1 && ` ${figures.share(weight)}`);
  });
  const rest = lines.size - facts.length;
  return rest ? [...facts, element("span", "fact", `and ${rest} more`)] : facts;
}

function survey(tree, node) {
  const { bounds, paths, siteFiles, siteLines, siteBinaries } = tree.profile;
  const [self, bySite] = [new Weight(), new Map()];
  const steps = node.depth - tree.firstCall;
  for (const sample of steps < 0 ? [] : tree.samplesOf(node)) {
    const site = tree.siteAt(sample, node.depth);
    if (!bySite.has(site)) bySite.set(site, new Weight());
    bySite.get(site).add(tree.weights[sample]);
    const leaf = tree.isInverted ? 0 : bounds[sample + 1] - bounds[sample] - 1;
    if (steps === leaf) self.add(tree.weights[sample]);
  }
  const [lines, binaries] = [new Map(), new Set()];
  for (const [site, { before, after }] of bySite) {
    const [file, line, binary] = [
      paths[siteFiles[site]],
      siteLines[site],
      paths[siteBinaries[site]],
    ];
    if (!binary.startsWith("[kernel")) binaries.add(baseName(binary));
    if (!file) continue;
    const key = `${line} ${file}`;
    if (!lines.has(key)) lines.set(key, { file, line, weight: new Weight() });
    lines.get(key).weight.add(-before);
    lines.get(key).weight.add(after);
  }
  return { self, lines, binaries };
}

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

// The menus for the sample type, the process and thread, and the grouping.

const MAX_OPTIONS = 1000; // a build can run a hundred thousand processes

class Choices {
  constructor(profile, onChange) {
    this.profile = profile;
    this.process = new OwnerMenu(byId("process"), "comm", "pid", "processes");
    this.thread = new OwnerMenu(byId("thread"), "thread", "tid", "threads");
    const measures = profile.measures.map(({ name }, n) => new Option(name, n));
    offer(byId("measure"), measures, measures.length > 1);
    byId("measure").value = profile.defaultMeasure;

    const groupings = Object.keys(profile.groups).filter(
      (by) => new Set(profile.groups[by]).size > 1,
    );
    const options = [new Option("none", ""), ...groupings.map((by) => new Option(`by ${by}`, by))];
    offer(byId("group"), options, groupings.length > 0);
    byId("group").value = groupings.includes("process") ? "process" : "";
    for (const menu of document.querySelectorAll("nav select")) menu.onchange = onChange;
  }

  get measure() {
    return this.profile.measures[byId("measure").value];
  }

  tree(isInverted) {
    const { profile } = this;
    const weights = weightsOf(profile, Number(byId("measure").value));
    const sizes = new Float64Array(profile.threads.length);
    profile.owners.forEach((owner, sample) => (sizes[owner] += Math.abs(weights[sample])));
    const threads = profile.threads.map((labels, n) => ({ ...labels, n, size: sizes[n] }));
    const isChosen = new Uint8Array(threads.length);
    for (const { n } of this.thread.narrow(this.process.narrow(threads))) isChosen[n] = 1;
    return new Tree(profile, weights, isChosen, profile.groups[byId("group").value], isInverted);
  }
}

function offer(menu, options, isShown) {
  menu.replaceChildren(...options);
  menu.parentElement.hidden = !isShown;
}

// Offers each name, and then each id whose name is shared. The heaviest come first.
class OwnerMenu {
  constructor(menu, nameLabel, idLabel, plural) {
    Object.assign(this, { menu, nameLabel, idLabel, plural });
  }

  // Fills the menu from these threads, and returns those of the chosen entry.
  narrow(threads) {
    const { menu } = this;
    const entries = this.#entries(threads);
    const chosen = entries.find(({ key }) => key === menu.value);
    const whole = threads.reduce((sum, { size }) => sum + size, 0) || 1;
    const listed = entries.filter((entry, n) => n < MAX_OPTIONS || entry === chosen);
    const options = listed.map(
      ({ key, text, size }) => new Option(`${text} · ${percent(size / whole)}`, key),
    );
    if (listed.length < entries.length) {
      options.push(new Option(`and ${WHOLE.format(entries.length - listed.length)} lighter ones`));
      options.at(-1).disabled = true;
    }
    offer(menu, [new Option("all", ""), ...options], entries.length > 1 || menu.value);
    menu.value = chosen?.key ?? "";
    return chosen?.threads ?? threads;
  }

  #entries(threads) {
    const names = [];
    const ids = [];
    for (const named of heaviestBy(threads, this.nameLabel)) {
      const name = named.value || "[no name]";
      const members = heaviestBy(named.threads, this.idLabel);
      const withId = ({ value }) => (value ? `${name} ${value}` : name);
      const text =
        members.length > 1 ? `${name}, ${members.length} ${this.plural}` : withId(members[0]);
      names.push({ ...named, key: JSON.stringify([name]), text });
      for (const member of members.length > 1 ? members : []) {
        ids.push({ ...member, key: JSON.stringify([name, member.value]), text: withId(member) });
      }
    }
    return [...names, ...ids.sort((a, b) => b.size - a.size)];
  }
}

function heaviestBy(threads, label) {
  const groups = new Map();
  for (const thread of threads) {
    const value = thread[label];
    if (!groups.has(value)) groups.set(value, { value, size: 0, threads: [] });
    groups.get(value).size += thread.size;
    groups.get(value).threads.push(thread);
  }
  return [...groups.values()].sort((a, b) => b.size - a.size);
}
