// node chain.js ADDON ACTION AMOUNT MILLISECONDS: a known chain, through native code and back.
const [addon, action, amount, milliseconds] = process.argv.slice(2);
const native = require(addon);

function inner() {
  native[action](+amount);
}

class Worker {
  middle() {
    native.call(inner);
  }
}

function outer(worker) {
  [worker].forEach(function each(one) {
    one.middle();
  });
}

function main() {
  const worker = new Worker();
  const used = () => (process.cpuUsage().user + process.cpuUsage().system) / 1000;
  require("fs").writeSync(1, "ready\n");
  const end = used() + +milliseconds;
  do outer(worker);
  while (used() < end);
}

main();
