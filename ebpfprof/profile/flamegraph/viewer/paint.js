// Which colour a frame has, and the legend that says why. The colours are palette.py's.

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
