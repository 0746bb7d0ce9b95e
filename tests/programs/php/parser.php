<?php
// PHP-Parser parses, resolves and prints its own source. Usage: parser.php FOLDER ROUNDS [OUTPUT]
// It starts after a byte of input, or at the input's end. With OUTPUT, Excimer profiles it.
set_include_path($argv[1]);
require 'PhpParser/autoload.php';

$sources = array_map('file_get_contents', glob("$argv[1]/PhpParser/{*,Node/*/*}.php", GLOB_BRACE));
$parser = (new PhpParser\ParserFactory())->create(PhpParser\ParserFactory::PREFER_PHP7);
$printer = new PhpParser\PrettyPrinter\Standard();
echo "ready\n";
fread(STDIN, 1);
if (isset($argv[3])) {
    $excimer = new ExcimerProfiler();
    $excimer->setPeriod(0.001);
    $excimer->setEventType(EXCIMER_REAL);
    $excimer->start();
}
for ($round = 0; $round < $argv[2]; $round++) {
    foreach ($sources as $source) {
        $traverser = new PhpParser\NodeTraverser();
        $traverser->addVisitor(new PhpParser\NodeVisitor\NameResolver());
        $printer->prettyPrintFile($traverser->traverse($parser->parse($source)));
    }
}
if (isset($excimer)) {
    $excimer->stop();
    file_put_contents($argv[3], $excimer->getLog()->formatCollapsed());
}
