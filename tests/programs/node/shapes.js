// node shapes.js: frames of every shape. `a_b` is called by `a` alone, and `a` by `main`.
let sum = 0;

function small_leaf(n) { return n + 1; }
function small() { for (let i = 0; i < 900; i++) sum = small_leaf(i); }

function uneven_leaf(a, b, c, d) { return a; }
function uneven() { for (let i = 0; i < 400; i++) sum = uneven_leaf(i) + uneven_leaf(i, 1, 2, 3, 4, 5); }

function spread_leaf(...all) { return all.length; }
function spread() { for (let i = 0; i < 100; i++) sum = spread_leaf(...[i, i]) + spread_leaf.apply(null, [i]); }

function sorting_compare(a, b) { return a - b; }
function sorting() { for (let i = 0; i < 10; i++) [5, 3, 8, 1, 9, 2, i].sort(sorting_compare); }

function* yielding_source() { for (let i = 0; i < 200; i++) yield i; }
function yielding() { for (const i of yielding_source()) sum = i; }

function making_Thing(n) { this.n = n; }
function making() { for (let i = 0; i < 300; i++) sum = new making_Thing(i).n; }

function matching() { for (let i = 0; i < 30; i++) sum = /(a+)b\d/.test("xxaaaaab" + i); }

function catching_thrower() { throw 1; }
function catching() { try { catching_thrower(); } catch (thrown) { sum = thrown; } }

function main() {
  require("fs").writeSync(1, "ready\n");
  for (;;) small(), uneven(), spread(), sorting(), yielding(), making(), matching(), catching();
}

main();
