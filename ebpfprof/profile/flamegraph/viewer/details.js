// What is known about one frame: in full below the graph, and in short beside the pointer.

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
  const isInZoom = view.zoom.parent && view.zoom.holds(node);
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

// The heaviest lines, with the whole path said once.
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
