<?php
// Chains of PHP and native code. Usage: chains.php SECONDS CASE...
// Each case runs for that much CPU time. The case `block` waits for a byte of input.
namespace Shop;

function cpu_seconds() {
    $usage = getrusage();
    return $usage['ru_utime.tv_sec'] + $usage['ru_stime.tv_sec']
        + ($usage['ru_utime.tv_usec'] + $usage['ru_stime.tv_usec']) / 1e6;
}

function spin() {
    $sum = 0;
    for ($n = 0; $n < 200000; $n++) $sum = ($sum * 31 + $n) & 0xffffff;
    return $sum;
}

function digest() {
    return sha1(str_repeat('x', 500000));
}

class Basket {
    public function total($item) {
        return spin() + self::größe();
    }

    public static function größe() {
        return strlen(digest());
    }

    public function __call($name, $arguments) {
        return spin();
    }
}

function calls() {
    $basket = new Basket();
    return array_map([$basket, 'total'], [1]);
}

function closures() {
    $inner = function () {
        return spin();
    };
    return $inner();
}

function magic() {
    return (new Basket())->missing();
}

function produce() {
    yield spin();
    yield spin();
}

function relay() {
    yield from produce();
}

function delegate() {
    yield from relay();
}

function generators() {
    foreach (delegate() as $value);
}

function shared_generators() {
    $shared = relay();
    $first = follow($shared);
    $second = follow($shared);
    $second->current();
    foreach ($first as $value);
}

function follow($generator) {
    yield from $generator;
}

function in_fiber() {
    spin();
    \Fiber::suspend();
    spin();
}

function fibers() {
    $fiber = new \Fiber('Shop\in_fiber');
    $fiber->start();
    $fiber->resume();
}

class Cycle {
    public $next;

    public function __destruct() {
        spin();
    }
}

function garbage() {
    $cycle = new Cycle();
    $cycle->next = $cycle;
    unset($cycle);
    gc_collect_cycles();
}

function deep($left = 150) {
    return $left ? deep($left - 1) + 1 : spin();
}

function patterns() {
    return preg_match_all('/\b(\w+) \1\b/', str_repeat('some other words ', 5000));
}

function allocate() {
    return strlen(str_repeat('x', 8 << 20));
}

function block() {
    echo "ready\n";
    fread(STDIN, 1);
}

function wait() {
    yield block();
}

function block_in_generator() {
    foreach (follow(follow(wait())) as $value);
}

foreach (array_slice($argv, 2) as $case) {
    $end = cpu_seconds() + $argv[1];
    do ("Shop\\$case")(); while ($case != 'block' && cpu_seconds() < $end);
}
