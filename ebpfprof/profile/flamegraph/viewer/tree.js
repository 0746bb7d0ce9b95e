// The call tree, expanded on demand. A node owns a range of `samples`, and finding its children
// sorts that range by callee. So the cost depends only on what is drawn.

class Call extends Weight {
  first = 0;
  end = 0;
  start = 0; // the weight to its left
  inlined = 0; // the weight of the calls that were inlined
  children = null;

  constructor(parent, fn) {
    super();
    this.parent = parent;
    this.fn = fn;
    this.depth = parent ? parent.depth + 1 : 0;
  }

  get isInlined() {
    return this.inlined * 2 > this.size;
  }

  // From the root's child to this node.
  path() {
    const nodes = [];
    for (let node = this; node.parent; node = node.parent) nodes.push(node);
    return nodes.reverse();
  }

  contains(other) {
    return other.depth >= this.depth && other.first >= this.first && other.end <= this.end;
  }
}

class Tree {
  // `groups` gives each of the profile's threads a root frame, or is undefined.
  constructor(profile, weights, isChosen, groups, isInverted) {
    Object.assign(this, { profile, weights, groups, isInverted });
    this.firstCall = groups ? 2 : 1; // the depth at which stacks begin
    this.root = new Call(null, profile.root);
    const { owners } = profile;
    const samples = new Uint32Array(owners.length);
    for (let sample = 0; sample < owners.length; sample++) {
      if (!weights[sample] || !isChosen[owners[sample]]) continue;
      samples[this.root.end++] = sample;
      this.root.add(weights[sample]);
    }
    this.samples = samples.subarray(0, this.root.end);
    this.scratch = new Uint32Array(this.root.end);
    this.callees = new Int32Array(this.root.end);
    this.childFor = new Array(profile.names.length).fill(null);
  }

  // -1 where the stack has no frame.
  siteAt(sample, depth) {
    const { bounds, sites } = this.profile;
    const steps = depth - this.firstCall;
    if (steps < 0 || steps >= bounds[sample + 1] - bounds[sample]) return -1;
    return sites[this.isInverted ? bounds[sample + 1] - 1 - steps : bounds[sample] + steps];
  }

  samplesOf(node) {
    return this.samples.subarray(node.first, node.end);
  }

  // The heaviest first.
  childrenOf(node) {
    return (node.children ??= this.#arrange(node, this.#weighChildren(node)));
  }

  #weighChildren(node) {
    const { samples, weights, callees, childFor } = this;
    const { siteFunctions, siteInlined, owners } = this.profile;
    const isGroup = node.depth + 1 < this.firstCall;
    const children = [];
    for (let n = node.first; n < node.end; n++) {
      const sample = samples[n];
      const site = this.siteAt(sample, node.depth + 1);
      const fn = isGroup ? this.groups[owners[sample]] : site < 0 ? -1 : siteFunctions[site];
      callees[n] = fn;
      if (fn < 0) continue;
      if (!childFor[fn]) children.push((childFor[fn] = new Call(node, fn)));
      const child = childFor[fn];
      child.add(weights[sample]);
      child.end++; // a count, until its place is known
      if (site >= 0 && siteInlined[site]) child.inlined += Math.abs(weights[sample]);
    }
    return children;
  }

  #arrange(node, children) {
    const { samples, scratch, callees, childFor } = this;
    const { names } = this.profile;
    children.sort((a, b) => b.size - a.size || (names[a.fn] < names[b.fn] ? -1 : 1));
    let { first: next, start } = node;
    for (const child of children) {
      const count = child.end;
      child.first = child.end = next;
      child.start = start;
      next += count;
      start += child.size;
    }
    for (let n = node.first; n < node.end; n++) {
      scratch[callees[n] < 0 ? next++ : childFor[callees[n]].end++] = samples[n];
    }
    for (let n = node.first; n < node.end; n++) samples[n] = scratch[n];
    for (const child of children) childFor[child.fn] = null;
    return children;
  }

  // Follows the path of another tree's node as far as this tree has it.
  follow(other) {
    let node = this.root;
    for (const { fn } of other.path()) {
      const next = this.childrenOf(node).find((child) => child.fn === fn);
      if (!next) break;
      node = next;
    }
    return node;
  }
}

// Which functions match a search, what they weigh, and where they are in the tree.

const exactly = (name) => `^${name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}$`;

// Names are full of brackets and stars, so the text also matches as it is.
function matcher(text, names) {
  // As a pattern, `parse()` would match every overload.
  if (text.includes("(") && names.includes(text)) return (name) => name === text;
  const mindsCase = /\p{Lu}/u.test(text);
  let pattern = null;
  try {
    pattern = new RegExp(text, mindsCase ? "" : "i");
  } catch {
    // Not a valid pattern, so match it literally.
  }
  return (name) => (mindsCase ? name : name.toLowerCase()).includes(text) || pattern?.test(name);
}

class Search {
  #found = [];
  #position = -1;
  #unvisited;

  constructor(tree, text) {
    const { names, kinds, bounds, sites, siteFunctions } = tree.profile;
    const test = matcher(text, names);
    this.tree = tree;
    this.matches = Uint8Array.from(names, (name, fn) => kinds[fn] !== "group" && test(name));
    this.isHit = new Uint8Array(tree.weights.length);
    for (const sample of tree.samples) {
      let at = bounds[sample];
      while (at < bounds[sample + 1] && !this.matches[siteFunctions[sites[at]]]) at++;
      this.isHit[sample] = at < bounds[sample + 1];
    }
    this.#unvisited = this.#outermost();
  }

  // A stack counts once, however many of its frames match.
  weightIn(node) {
    const weight = new Weight();
    for (const sample of this.tree.samplesOf(node)) {
      if (this.isHit[sample]) weight.add(this.tree.weights[sample]);
    }
    return weight;
  }

  next() {
    if (this.#position + 1 === this.#found.length) {
      const { value } = this.#unvisited.next();
      if (value) this.#found.push(value);
    }
    this.#position = this.#position + 1 < this.#found.length ? this.#position + 1 : 0;
    return this.#found[this.#position];
  }

  previous() {
    this.#position = Math.max(this.#position - 1, 0);
    return this.#found[this.#position] ?? this.next();
  }

  // Visits the heaviest first. Each round halves the weight that a node needs to be visited.
  *#outermost() {
    const { tree } = this;
    let waiting = [tree.root];
    for (let least = tree.root.size; waiting.length; least /= 2) {
      const [pending, found] = [waiting, []];
      waiting = [];
      for (const node of pending) {
        if (node.size < least) waiting.push(node);
        else if (this.matches[node.fn]) found.push(node);
        else if (this.weightIn(node).size)
          tree.childrenOf(node).forEach((child) => pending.push(child));
      }
      yield* found.sort((a, b) => b.size - a.size);
    }
  }
}
