// The menus: which measure, which process and thread, and what the stacks are grouped by.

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

  // Lists these threads' owners, and returns the threads of the one that is chosen.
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
