// DOM helpers. Strings become text nodes, so a name is never parsed as markup.

const byId = (id) => document.getElementById(id);
const isPressed = (id) => byId(id).getAttribute("aria-pressed") === "true";

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function swatch(fill) {
  const made = element("i", "swatch");
  made.style.background = fill;
  return made;
}

const baseName = (path) => path.slice(path.lastIndexOf("/") + 1);

// Frame colours and their legend. palette.py defines the colours.

const UNMATCHED = { fill: ["#eceef2", "#262a33"], ink: ["#626b7a", "#98a1b1"] };
const MIDDLE_SHADE = 2;

class Paint {
  isDark = false;

  constructor(profile) {
    this.profile = profile;
    this.steps = (profile.colours.changes.length - 1) / 2;
  }

  fill(colour) {
    return colour.fill[+this.isDark];
  }

  ink(colour) {
    return colour.ink[+this.isDark];
  }

  ofFunction(fn, isInlined = false) {
    const { colours, kinds, shades } = this.profile;
    return colours[kinds[fn]][+isInlined][shades[fn]];
  }

  ofChange({ before, after, net }) {
    const strength = Math.sqrt(Math.abs(net) / (Math.max(before, after) || 1));
    return this.profile.colours.changes[
      this.steps + Math.sign(net) * Math.floor(strength * this.steps)
    ];
  }

  // A search leaves only its matches in colour, and at full strength even if they are inlined.
  ofNode(node, search = null) {
    if (search && !search.matches[node.fn]) return UNMATCHED;
    if (this.profile.isDifference) return this.ofChange(node);
    return this.ofFunction(node.fn, node.isInlined && !search);
  }

  // `onIncomplete` is called when the user asks to see the incomplete stacks.
  legend(tree, onIncomplete) {
    const items = this.profile.isDifference ? [this.#scale()] : this.#kinds();
    const share = incompleteShare(tree);
    if (share) {
      const colour = this.profile.colours.incomplete[0][0];
      const key = !this.profile.isDifference && swatch(this.fill(colour));
      const button = element("button", "", key, `${percent(share)} incomplete`);
      button.title = "Find the stacks that could not be unwound to their end";
      button.onclick = onIncomplete;
      items.push(element("li", "", button));
    }
    return items;
  }

  #scale() {
    const swatches = this.profile.colours.changes.map((colour) => swatch(this.fill(colour)));
    return element("li", "", "shrank", element("span", "scale", ...swatches), "grew");
  }

  #kinds() {
    const { colours, kinds, siteFunctions, siteInlined } = this.profile;
    const present = ["native", "managed", "kernel"].filter((kind) => kinds.includes(kind));
    const key = (kind, inlined) => swatch(this.fill(colours[kind][inlined][MIDDLE_SHADE]));
    const items = present.map((kind) => element("li", "", key(kind, 0), kind));
    const inlining = present.filter((kind) =>
      siteFunctions.some((fn, site) => siteInlined[site] && kinds[fn] === kind),
    );
    if (inlining.length) {
      const keys = element("span", "scale", ...inlining.map((kind) => key(kind, 1)));
      items.push(element("li", "inlined", keys, "inlined"));
    }
    return items;
  }
}

function incompleteShare({ profile, samples, weights, root }) {
  const { bounds, sites, siteFunctions, kinds } = profile;
  let size = 0;
  for (const sample of samples) {
    const isEmpty = bounds[sample] === bounds[sample + 1];
    if (!isEmpty && kinds[siteFunctions[sites[bounds[sample]]]] === "incomplete") {
      size += Math.abs(weights[sample]);
    }
  }
  return size && size / root.size;
}

// Draws the tree. The canvas has the size of the viewport, however deep the stacks are.

const ROW = 19;
const MARGIN = 14;
const NARROWEST = 0.4; // pixels
const NAMED = 28; // pixels that a frame needs to show some of its name
const TRUNK = 0.85; // of the width
const FADED = 0.38;

class Graph {
  rows = []; // by depth: boxes of { node, x, width }, where a run of slivers has no node
  #letterWidths = new Map();

  constructor(view, paint) {
    this.view = view;
    this.paint = paint;
    this.port = byId("graph");
    this.canvas = this.port.querySelector("canvas");
    this.context = this.canvas.getContext("2d");
    this.font = `12px ${getComputedStyle(document.body).fontFamily}`;
  }

  layOut() {
    const { tree, zoom } = this.view;
    const fromRoot = this.#scrolledFromRoot();
    this.width = this.port.clientWidth;
    this.height = this.port.clientHeight;
    this.scale = (this.width - 2 * MARGIN) / zoom.size;
    const whole = (node) => [{ node, x: MARGIN, width: this.width - 2 * MARGIN }];
    this.rows = zoom.size ? [tree.root, ...zoom.path()].map(whole) : [];
    for (let row = this.rows.at(-1); row && (row = this.#rowAfter(row)).length;)
      this.rows.push(row);

    this.isUpright = !tree.isInverted;
    this.extent = Math.max(this.rows.length * ROW + 2 * MARGIN, this.height);
    byId("extent").style.height = `${this.extent}px`;
    this.canvas.style.width = `${this.width}px`;
    this.canvas.style.height = `${this.height}px`;
    this.port.scrollTop = this.isUpright ? this.extent - this.height - fromRoot : fromRoot;
  }

  #scrolledFromRoot() {
    return this.isUpright ? this.extent - this.height - this.port.scrollTop : this.port.scrollTop;
  }

  #rowAfter(row) {
    const next = [];
    for (const { node } of row) {
      const children = node ? this.view.tree.childrenOf(node) : [];
      for (const child of children) {
        const x = MARGIN + (child.start - this.view.zoom.start) * this.scale;
        if (this.widthOf(child) >= NARROWEST) {
          next.push({ node: child, x, width: this.widthOf(child) });
          continue;
        }
        // The rest are narrower. Left blank, they would look like the caller's self time.
        const last = children.at(-1);
        const width = (last.start + last.size - child.start) * this.scale;
        if (width >= NARROWEST) next.push({ node: null, x, width });
        break;
      }
    }
    return next;
  }

  widthOf(node) {
    return node.size * this.scale;
  }

  // From the top of the canvas.
  #top(depth) {
    const fromRoot = MARGIN + depth * ROW;
    return (this.isUpright ? this.extent - fromRoot - ROW : fromRoot) - this.port.scrollTop;
  }

  nodeAt({ offsetX: x, offsetY: y }) {
    const steps = Math.floor((y - this.#top(0)) / ROW);
    const row = this.rows[this.isUpright ? -steps : steps];
    return row?.find((box) => x >= box.x && x < box.x + box.width)?.node ?? null;
  }

  scrollTo(node) {
    this.#reveal(node.depth + 1, node.depth - 1);
  }

  // If the graph is too tall, scrolls past the frames that nearly every stack shares.
  scrollToBranches() {
    const deepest = (least) =>
      this.rows.findLastIndex((row) => row.some(({ width }) => width >= least));
    this.#reveal(-1, deepest(NAMED / 3) + 2, deepest(TRUNK * this.width) - 3);
  }

  // Later nodes take precedence.
  #reveal(...depths) {
    for (const depth of depths) {
      const top = this.#top(depth);
      this.port.scrollTop += Math.min(top, 0) + Math.max(top + ROW - this.height, 0);
    }
  }

  draw() {
    const { canvas, context } = this;
    const ratio = devicePixelRatio;
    canvas.width = Math.round(this.width * ratio);
    canvas.height = Math.round(this.height * ratio);
    context.scale(ratio, ratio);
    context.textBaseline = "middle";
    const style = getComputedStyle(this.port);
    this.rows.forEach((row, depth) => {
      const top = Math.round(this.#top(depth) * ratio) / ratio;
      if (top < -ROW || top > this.height) return;
      for (const box of row) {
        if (box.node) this.#drawFrame(box, top, style.color);
        else this.#drawSlivers(box, top, style.color);
      }
    });
  }

  #drawSlivers({ x, width }, top, colour) {
    this.context.globalAlpha = 0.12;
    this.context.fillStyle = colour;
    this.context.fillRect(x, top, width, ROW - 1);
  }

  #drawFrame({ node, x, width }, top, textColour) {
    const { context, paint, view } = this;
    const isFaded = !view.search && node.depth < view.zoom.depth;
    const colour = paint.ofNode(node, view.search);
    const inner = width - Math.min(1, width / 4);
    context.globalAlpha = isFaded ? FADED : 1;
    context.fillStyle = paint.fill(colour);
    if (width < 6) {
      context.fillRect(x, top, inner, ROW - 1);
    } else {
      context.beginPath();
      context.roundRect(x, top, inner, ROW - 1, 2.5);
      context.fill();
    }
    context.globalAlpha = 1;
    const isCursor = node === view.cursor && node !== view.zoom;
    // In a difference, a match that has not changed is as grey as all the rest.
    if (isCursor || (view.figures.isDifference && view.search?.matches[node.fn])) {
      context.strokeStyle = textColour;
      context.lineWidth = isCursor ? 2 : 0.5;
      context.strokeRect(x + 1, top + 1, inner - 2, ROW - 3);
    }
    if (inner < NAMED) return;
    context.font = node.isInlined ? `italic ${this.font}` : this.font;
    context.fillStyle = isFaded ? textColour : paint.ink(colour);
    context.fillText(
      this.#fitted(view.tree.profile.names[node.fn], inner - 8),
      x + 5,
      top + ROW / 2,
    );
  }

  #fitted(name, room) {
    let [used, length, cut] = [0, 0, 0];
    for (const letter of name) {
      used += this.#letterWidth(letter);
      length += letter.length;
      if (used > room) return `${name.slice(0, cut)}…`;
      if (used + this.#letterWidth("…") <= room) cut = length;
    }
    return name;
  }

  #letterWidth(letter) {
    const widths = this.#letterWidths;
    if (!widths.has(letter)) widths.set(letter, this.context.measureText(letter).width);
    return widths.get(letter);
  }
}
